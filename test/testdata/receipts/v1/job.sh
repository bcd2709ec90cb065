sort data.csv >/out/sorted; echo "$MODE"; echo oops >&2; exit 3
