package remote

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/smallfile"
)

const (
	formatVersion = 1
	maxConfig     = 16 << 10
	tokenLabel    = "cloisterhost1"
)

// A Config is all that a client needs. Its token makes it a secret.
type Config struct {
	Version int `json:"version"`
	// URL may be several, with commas between them, for a Fleet.
	URL string `json:"url"`
	// Token reads cloisterhost1.RUNNER.ID.SECRET. It names its runner's key, so
	// whoever holds one needs no other pin, and never shows it to another server.
	Token string `json:"token"`
}

// ReadConfig reads a file that holds a Config, or only a token.
func ReadConfig(path string) (Config, error) {
	data, err := smallfile.ReadText(path, maxConfig)
	if err != nil {
		return Config{}, err
	}
	c := Config{Version: formatVersion, Token: strings.TrimSpace(string(data))}
	// No error quotes the file.
	if !IsToken(c.Token) {
		c = Config{}
		err := json.Unmarshal(data, &c)
		if bad, ok := errors.AsType[*json.SyntaxError](err); ok {
			return c, fmt.Errorf("%s is cut short, or is neither a token nor plain JSON: see byte %d", path, bad.Offset)
		} else if err != nil || c.Version == 0 {
			return c, fmt.Errorf(`%s is not a runner's config, which has the whole number "version" and the texts "url" and "token"`, path)
		}
	}
	if c.Version != formatVersion {
		return c, fmt.Errorf("%s has version %d, and this program reads version %d", path, c.Version, formatVersion)
	}
	return c, nil
}

// IsToken reports whether text has the form of a runner's token.
func IsToken(text string) bool { return tokenPattern().MatchString(strings.TrimSpace(text)) }

var tokenPattern = lazyPattern(`^` + tokenLabel + `\.([0-9a-f]{64})\.([0-9a-f]{16})\.[0-9a-f]{64}$`)

type credential struct {
	runner   manifest.Bytes32
	id, text string
}

func parseCredential(text string) (credential, error) {
	c := credential{text: strings.TrimSpace(text)}
	parts := tokenPattern().FindStringSubmatch(c.text)
	if parts == nil {
		return c, errors.New(`the runner's token is not one that "cloister serve" made, or is cut short`)
	}
	c.id = parts[2]
	return c, c.runner.UnmarshalText([]byte(parts[1]))
}

func (c credential) hash() manifest.Bytes32 { return sha256.Sum256([]byte(c.text)) }

func parseURLs(list string) (urls []*url.URL, _ error) {
	for address := range strings.SplitSeq(list, ",") {
		u, err := parseURL(strings.TrimSpace(address))
		if err != nil {
			return nil, err
		}
		urls = append(urls, u)
	}
	return urls, nil
}

func parseURL(address string) (*url.URL, error) {
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || strings.Contains(address, ",") || u.User != nil || strings.Trim(u.Path, "/")+u.RawQuery+u.Fragment != "" {
		return nil, errors.New("a runner's URL is https://HOST:PORT, with no token in it")
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host}, nil
}
