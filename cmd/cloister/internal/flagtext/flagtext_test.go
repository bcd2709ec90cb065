package flagtext

import (
	"maps"
	"os"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/cloister/cloister/launcher"
)

func writeFile(t *testing.T, name, content string) {
	t.Helper()
	if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestSize(t *testing.T) {
	for text, want := range map[string]Size{
		"512M": 512 << 20, "512m": 512 << 20, "2GiB": 2 << 30, "1.5 GB": 3 << 29, "4096": 4096, "1k": 1024,
		"": 0, "0": 0, "-1G": 0, "1,5G": 0, "G": 0, "1e9": 0, "5X": 0, strings.Repeat("9", 400): 0,
	} {
		var got Size
		if err := got.Set(text); got != want || (err != nil) != (want == 0) {
			t.Errorf("%.20q gives %d, %v; want %d", text, got, err, want)
		}
	}
}

func TestInput(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "12:30.log", "")
	for text, want := range map[string]launcher.Input{
		"a.csv": {Path: "a.csv"}, "a.csv:b.csv": {Path: "a.csv", Name: "b.csv"},
		"12:30.log": {Path: "12:30.log"}, "12:30.log:noon": {Path: "12:30.log", Name: "noon"},
		"a:ro": {Path: "a", ReadOnly: true}, "a:b:ro": {Path: "a", Name: "b", ReadOnly: true}, "a:./ro": {Path: "a", Name: "./ro"},
		"12:30.log:ro": {Path: "12:30.log", ReadOnly: true}, ":ro": {}, "a::ro": {},
		"": {}, "a:": {}, ":a": {},
	} {
		if got, err := Input(text); got != want || (err != nil) != (want.Path == "") {
			t.Errorf("%q gives %+v, %v", text, got, err)
		}
	}
}

func TestSecret(t *testing.T) {
	t.Chdir(t.TempDir())
	const raw = "\xef\xbb\xbf\x00 pepper\r\n"
	writeFile(t, "salt", raw)
	if got, err := Secret("s=@salt", nil); err != nil || got.Name != "s" || string(got.Value) != raw {
		t.Errorf("got %q, %v", got, err)
	}
	for text, want := range map[string]string{
		"s=hunter2": "NAME=@FILE", "hunter2": "NAME=@FILE", "s=@gone": "no such file", "s=@/dev/zero": "larger than 4M",
	} {
		if _, err := Secret(text, nil); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v, want %q and no value", text, err, want)
		}
	}
}

func TestEnvFileAsPeopleSaveIt(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("INHERITED", "from here")
	const text = "A=1\n\n# note\nexport B = \" two \" # why\n  C='it\"s'\nD=x#y=é \nE=\nINHERITED\nUNSET_HERE\n"
	want := map[string]string{"A": "1", "B": " two ", "C": `it"s`, "D": "x#y=é", "E": "", "INHERITED": "from here"}
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(text)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for form, content := range map[string]string{
		"plain": text, "BOM": "\ufeff" + text, "UTF-16": string(wide),
		"CRLF": strings.ReplaceAll(text, "\n", "\r\n"), "CR": strings.ReplaceAll(text, "\n", "\r"),
	} {
		writeFile(t, "env", content)
		got := make(map[string]string)
		if err := EnvFile(got, "env"); err != nil || !maps.Equal(got, want) {
			t.Errorf("%s: got %q, %v", form, got, err)
		}
	}
	for content, want := range map[string]string{
		"A=1\nKEY=\"hunter2\n": "env:2: a quoted value", "hunter2 is it\n": "env:1: want NAME=VALUE",
		"A=hunter2 # old": "env:1: \" #\" may or may not",
		"=hunter2":        "env:1: want NAME=VALUE", string(wide[2:]): "save it as UTF-8",
	} {
		writeFile(t, "env", content)
		if err := EnvFile(map[string]string{}, "env"); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v, want %q and no value", content, err, want)
		}
	}
}
