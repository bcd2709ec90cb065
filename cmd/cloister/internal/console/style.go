package console

import (
	"regexp"
	"slices"
	"strings"
)

const reset = "\x1b[0m"

func isReset(sequence string) bool { return strings.Trim(sequence[2:], "0") == "m" }

// aspects match the parameters of SGR that a workload may use, each those that set
// or clear one aspect of its text. Concealing, blinking and fonts are not among them.
var aspects = [...]*regexp.Regexp{
	aspect(`1|2|22`),       // weight
	aspect(`3|23`),         // italics
	aspect(`4|4:[0-5]|24`), // underlining
	aspect(`7|27`),         // reversal
	aspect(`9|29`),         // striking out
	aspect(`3[0-79]|9[0-7]|38` + extendedColour),  // foreground
	aspect(`4[0-79]|10[0-7]|48` + extendedColour), // background
}

const extendedColour = `(;5;\d{1,3}|;2(;\d{1,3}){3}|:5:\d{1,3}|:2:?(:\d{1,3}){3})`

func aspect(parameters string) *regexp.Regexp { return regexp.MustCompile(`^0?(` + parameters + `)$`) }

// parameter matches one, with the further ones that belong to a colour. A colour
// that is malformed takes all the rest.
var parameter = regexp.MustCompile(`0?[345]8` + extendedColour + `;|0?[345]8;.*|[^;]*;`)

// A style holds the latest parameter for each of the aspects.
type style [len(aspects)]string

// apply returns what may be shown of an escape sequence, which is nothing unless it is SGR.
func (s *style) apply(sequence []byte) string {
	list, isControl := strings.CutPrefix(string(sequence), "\x1b[")
	list, isSGR := strings.CutSuffix(list, "m")
	if !isControl || !isSGR || strings.Trim(list, "0123456789;:") != "" {
		return ""
	}
	var kept []string
	for _, p := range parameter.FindAllString(list+";", -1) {
		p = strings.TrimSuffix(p, ";")
		if i := slices.IndexFunc(aspects[:], func(a *regexp.Regexp) bool { return a.MatchString(p) }); i >= 0 {
			s[i], kept = p, append(kept, p)
		} else if p == "" || p == "0" || p == "00" {
			*s, kept = style{}, append(kept, p)
		}
	}
	return sgr(kept)
}

// String returns the sequence that sets s, starting from the terminal's own style.
func (s style) String() string {
	return sgr(slices.DeleteFunc(s[:], func(p string) bool { return p == "" }))
}

func sgr(parameters []string) string {
	if len(parameters) == 0 {
		return ""
	}
	return "\x1b[" + strings.Join(parameters, ";") + "m"
}
