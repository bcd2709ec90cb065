// Package show lays out verdicts and claims for people. All that it is given may come from hostile evidence.
package show

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
)

// Claims writes one line for each claim, under its name in JSON, which is also
// its name in a policy's rules.
func Claims(w io.Writer, c attest.Claims) error {
	data, err := json.Marshal(c)
	if err != nil {
		return err
	}
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.UseNumber()
	var lines strings.Builder
	if err := flatten(&lines, dec, ""); err != nil {
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(table, lines.String()); err != nil {
		return err
	}
	return table.Flush()
}

// flatten writes the next JSON value, keeping the order of its members.
func flatten(b *strings.Builder, dec *json.Decoder, name string) error {
	token, err := dec.Token()
	if err != nil {
		return err
	}
	var numbers []string
	switch token {
	case json.Delim('{'):
		for dec.More() {
			key, err := dec.Token()
			if err != nil {
				return err
			}
			if err := flatten(b, dec, strings.TrimPrefix(fmt.Sprint(name, ".", key), ".")); err != nil {
				return err
			}
		}
	case json.Delim('['):
		for i := 0; dec.More(); i++ {
			item, err := dec.Token()
			if err != nil {
				return err
			}
			if n, ok := item.(json.Number); ok {
				numbers = append(numbers, n.String())
			} else {
				fmt.Fprintf(b, "  %s[%d]\t%s\n", name, i, printable.Line(fmt.Sprint(item)))
			}
		}
		if len(numbers) > 0 {
			fmt.Fprintf(b, "  %s\t%s\n", name, strings.Join(numbers, " "))
		}
	case nil, "":
		return nil
	default:
		fmt.Fprintf(b, "  %s\t%s\n", name, printable.Line(fmt.Sprint(token)))
		return nil
	}
	_, err = dec.Token() // the closing bracket
	return err
}
