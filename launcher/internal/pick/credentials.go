package pick

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// holdsCredentials knows files such as .env and .env.local by their names.
func holdsCredentials(name string) bool {
	base := strings.ToLower(path.Base(name))
	if strings.HasPrefix(base, ".env.") {
		return !slices.Contains([]string{".example", ".sample", ".template", ".tmpl", ".dist"}, path.Ext(base))
	}
	return base == ".env" || base == ".git-credentials" || strings.HasSuffix(name, ".git/credentials")
}

// isGitConfig also knows those of submodules, work trees and bare repositories.
func isGitConfig(name string) bool {
	base := path.Base(name)
	return (base == "config" || base == "config.worktree") && strings.Contains(name, ".git/")
}

var (
	// A setting can follow its section's name, be commented out, and go on after a backslash.
	secretSetting = regexp.MustCompile(`(?im)^([ \t]*\[.*?\])?[ \t#;]*` +
		`(?:(?:extraheader|[\w-]*(?:pass|password|token|secret|apikey))[ \t]*=|helper[ \t]*=[ \t"]*!|proxy[ \t]*=.*@)(?:.*\\\r?\n)*.*`)
	// Over HTTP a token is often given as the user's name. Over SSH that name is needed.
	webUser  = regexp.MustCompile(`(?i)((?:https?|ftps?)://)[^/\s"]*@`)
	password = regexp.MustCompile(`(://[^/\s":@]*):[^/\s"]*@`)
)

// withoutCredentials returns a git configuration that git can still read.
func withoutCredentials(config string) string {
	config = secretSetting.ReplaceAllString(config, "$1")
	return password.ReplaceAllString(webUser.ReplaceAllString(config, "$1"), "$1@")
}
