package conditions

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// asCode says how a data input could come to be run, or returns "".
func (cs *Conditions) asCode(c input) string {
	workdirs := append(slices.Clone(cs.workdir.values), "/sandbox")
	// names reports whether a path, from any of the working folders, is c or lies in it.
	names := func(word string) bool {
		return cs.workdir.anything && path.Base(word) == path.Base(c.name) || slices.ContainsFunc(workdirs, func(dir string) bool {
			if path.IsAbs(word) {
				dir = "/"
			}
			name, inside := strings.CutPrefix(path.Join(dir, word), "/sandbox/")
			return inside && c.holds(name)
		})
	}
	searched := func(variable string) bool {
		return loadsCode(variable) && slices.ContainsFunc(cs.env.choices[variable].values, func(value string) bool {
			return slices.ContainsFunc(pathsIn(value), names)
		})
	}
	switch {
	case c.executable || codeName.MatchString(c.name) || c.folder && codeFolder.MatchString(c.name):
		return "looks like code"
	case slices.ContainsFunc(cs.env.names, searched):
		return "is where a variable has code loaded from"
	case c.folder && (cs.workdir.anything || slices.ContainsFunc(cs.workdir.values, names)):
		return "can be the working folder, from which code is loaded,"
	case cs.command.runs(names):
		return "is run by the command"
	}
	return ""
}

// holds reports whether a path within /sandbox is c, or lies in it. A path with "*" in it
// is a shell's pattern.
func (c input) holds(name string) bool {
	for ; name != "."; name = path.Dir(name) {
		if globbed, _ := path.Match(name, c.name); globbed || name == c.name || c.pattern != nil && c.pattern.MatchString(name) {
			return true
		}
	}
	return false
}

func anyOf(words string) string { return "(" + strings.Join(strings.Fields(words), "|") + ")" }

var (
	// codeName matches files that tools load by their name: programs, settings and lists of packages.
	codeName = regexp.MustCompile(`(?i)(^|/)(\.[^/]*|` + anyOf(`(gnu)?makefile rakefile gemfile pipfile snakefile justfile requirements[^/]*\.txt
		package(-lock)?\.json pyproject\.toml setup\.cfg pytest\.ini tox\.ini pyvenv\.cfg`) + `)$|\.` + anyOf(`py pyc pyw pyz pth ipynb so sh bash zsh
		js mjs cjs ts node rb pl pm php lua tcl r rmd jl jar class java wasm whl egg pkl pickle joblib sql awk sed mk go c cc cpp rs`) + `$`)
	// codeFolder matches folders that hold code, and those that would stand in for one of Python's common modules.
	codeFolder = regexp.MustCompile(`(^|/)` + anyOf(`node_modules site-packages __pycache__ sitecustomize usercustomize venv vendor bin lib libs src scripts
		plugins argparse base64 collections csv datetime email hashlib html http json logging pathlib random re secrets sqlite3 statistics string
		xml numpy pandas yaml`) + `$`)

	// loader matches the variables through which loaders, interpreters and common tools take code.
	loader = regexp.MustCompile(`(?i)^` + anyOf(`LD_ PYTHON NODE_ PERL RUBY GEM_ BUNDLE_ JAVA_ JDK_ LUA_ R_ JULIA_ PHP DOTNET_ CORECLR_ BASH GIT_ PIP_ NPM_ UV_ XDG_ OPENSSL_`) +
		`|^` + anyOf(`PATH HOME ENV SHELL SHELLOPTS IFS PS4 PROMPT_COMMAND ZDOTDIR EDITOR VISUAL PAGER BROWSER CC CXX MAKEFILES (MAKE|GO|C|CXX|LD|RUST)FLAGS`) +
		`$|[^_]PATH$|_` + anyOf(`(LIBRARY|PLUGIN|MODULE|LOAD|DRIVER)_PATH GCONV_PATH OPTS OPTIONS PRELOAD PLUGINS MODULE COMMAND CMD`) + `$|^GCONV_PATH$`)
	// harmless matches those among them that are common and only flip a switch.
	harmless = regexp.MustCompile(`^` + anyOf(`NODE_ENV PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONUTF8 GIT_(COMMIT|SHA|BRANCH|TOKEN) NPM_TOKEN`) + `$`)

	shell       = regexp.MustCompile(`^` + anyOf(`sh bash dash ash ksh zsh`) + `$`)
	interpreter = regexp.MustCompile(`^` + anyOf(`sh bash dash ash ksh zsh source python[0-9.]* pypy[0-9.]* ipython node(js)? deno bun perl[0-9.]* ruby php[0-9.]*
		lua[0-9.]* luajit tclsh Rscript julia java pwsh pytest`) + `$`)
	// A filter takes its program from the file after -f.
	filter = regexp.MustCompile(`^` + anyOf(`[gmn]?awk sed jq make psql R`) + `$`)
	// A builder runs what the project in its working folder says, or a package that it installs.
	builder = regexp.MustCompile(`^` + anyOf(`g?make cmake ninja pip[0-9.]* uv poetry tox npm npx yarn pnpm go cargo mvn gradle gem bundle rake`) + `$`)
	// evaluates matches a script that runs text which it has read.
	evaluates = regexp.MustCompile(`(^|[^.\w-])(eval[ (]|exec\()|\brun_path\(|\|\s*(\S*/)?(sh|bash|dash|python[0-9.]*|node|perl|ruby)( -s?)?\s*($|[;&|)])|-[ce] ["']?(\$\(|` + "`)")
)

func loadsCode(variable string) bool {
	return loader.MatchString(variable) && !harmless.MatchString(variable)
}

// loads reports whether the value of a variable can choose the code under one of c's lines.
func (c commands) loads(variable string) bool {
	return loadsCode(variable) || c.runs(func(word string) bool { return word == "$"+variable || word == "${"+variable+"}" })
}

// runs reports whether one of c's lines takes as its program a word that the job's owner
// controls. free says which words those are.
func (c commands) runs(free func(word string) bool) bool {
	return slices.ContainsFunc(c.lines, func(words []string) bool { return runs(words, free) })
}

func runs(words []string, free func(string) bool) bool {
	for i, word := range words {
		program, rest := path.Base(word), words[i+1:]
		variable, value, assigns := strings.Cut(word, "=")
		switch {
		case i == 0 && strings.ContainsAny(word, "/$") && !assigns && free(word),
			assigns && loadsCode(variable) && slices.ContainsFunc(pathsIn(value), free),
			(interpreter.MatchString(program) || i == 0 && word == ".") && interprets(program, rest, free):
			return true
		case builder.MatchString(program) && len(rest) > 0 && rest[0] == "install" && slices.ContainsFunc(rest[1:], free):
			return true
		case filter.MatchString(program):
			for n, option := range rest {
				if file, joined := strings.CutPrefix(option, "--file="); joined && free(file) ||
					slices.Contains([]string{"-f", "--file", "--from-file", "-C"}, option) && n+1 < len(rest) && free(rest[n+1]) {
					return true
				}
			}
		}
	}
	return false
}

// interprets reports whether an interpreter with these arguments runs a word that free matches.
// Whatever follows the script or the module is that code's own argument.
func interprets(program string, arguments []string, free func(string) bool) bool {
	for i, word := range arguments {
		_, value, _ := strings.Cut(word, "=")
		isOption := strings.HasPrefix(word, "-")
		switch {
		case isOption && !strings.HasPrefix(word, "--") && i+1 < len(arguments) &&
			(strings.HasSuffix(word, "c") && program != "java" || strings.HasSuffix(word, "e") && !shell.MatchString(program)):
			return scriptRuns(arguments[i+1], shell.MatchString(program), free)
		case word == "-m" && i+1 < len(arguments):
			return free(strings.ReplaceAll(arguments[i+1], ".", "/"))
		case slices.ContainsFunc(pathsIn(word), free) && !isOption, value != "" && free(value):
			return true
		case !isOption && (i == 0 || codeName.MatchString(word)):
			return false
		}
	}
	return false
}

// scriptRuns is runs for a script that is given inline.
func scriptRuns(script string, isShell bool, free func(string) bool) bool {
	if free(script) || evaluates.MatchString(script) && slices.ContainsFunc(pathsIn(script), free) {
		return true
	}
	entered := false
	for line := range strings.FieldsFuncSeq(script, among(";&|()`\n")) {
		words := strings.FieldsFunc(line, among(" \t<\"'"))
		if !isShell || len(words) == 0 {
			continue
		}
		if runs(words, free) || entered && runsWorkdir(words[0]) {
			return true
		}
		entered = entered || words[0] == "cd" && slices.ContainsFunc(words[1:], free)
	}
	return false
}

// runsWorkdir reports whether a program is in the working folder, or loads code from there.
func runsWorkdir(program string) bool {
	inside := strings.Contains(program, "/") && !path.IsAbs(program) && !strings.HasPrefix(program, "../") && !strings.ContainsAny(program, "=$")
	return inside || program == "." || interpreter.MatchString(path.Base(program)) || builder.MatchString(path.Base(program))
}

// pathsIn splits a list of paths, a list of options or a script into what may be paths.
func pathsIn(text string) []string { return strings.FieldsFunc(text, among(" \t\n:;,=()<>|&`\"'")) }

func among(characters string) func(rune) bool {
	return func(r rune) bool { return strings.ContainsRune(characters, r) }
}
