//go:build integration

package test

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// realIndex returns the flags for the index that this machine's installer uses. ask prints its
// address, and nothing if it is the public one. probe is a page whose files show where they are kept.
func realIndex(t *testing.T, ecosystem, public, probe string, ask ...string) []string {
	setting, _ := exec.Command(ask[0], ask[1:]...).Output() // pip fails for a setting that is not there
	index, err := url.Parse(strings.TrimSuffix(cmp.Or(strings.TrimSpace(string(setting)), public), "/") + "/")
	check(t, err)
	if index.Scheme != "https" {
		t.Fatalf("the gate needs HTTPS, and this machine's index for %s has none", ecosystem)
	}
	response, err := http.Get(index.JoinPath(probe).String())
	check(t, err)
	page, err := io.ReadAll(response.Body)
	check(t, err)
	check(t, response.Body.Close())

	var flags []string
	if password, _ := index.User.Password(); index.User != nil {
		flags = []string{"--secret", "login=@" + savedFile(t, []byte(index.User.Username()+":"+password)), "--credential", "login=" + index.Hostname() + ",scheme=Basic"}
		index.User = nil
	}
	// A mirror may have a root of its own, which this machine trusts, and a private address.
	chain := response.TLS.VerifiedChains[0]
	flags = append(flags, "--packages", ecosystem+"="+index.String(), "--trust-root", saveCertificate(t, &tls.Certificate{Leaf: chain[len(chain)-1]}))
	hosts := []*url.URL{index}
	if link := fileLink.FindSubmatch(page); link != nil && string(link[1]) != index.Host {
		hosts, flags = append(hosts, &url.URL{Host: string(link[1])}), append(flags, "--package-host", string(link[1]))
	}
	for _, host := range hosts {
		port := cmp.Or(host.Port(), "443")
		if found, _ := net.DefaultResolver.LookupNetIP(t.Context(), "ip4", host.Hostname()); len(found) > 0 {
			flags = append(flags, "--allow-map", fmt.Sprintf("%s:%s=%s:%[2]s", host.Hostname(), port, found[0].Unmap()))
		}
	}
	return flags
}

var fileLink = regexp.MustCompile(`"https://([^/"]+)/[^"]*\.(?:whl|tgz)`)

func requireInstalls(t *testing.T, report installReport, names ...string) {
	t.Helper()
	for _, name := range names {
		if !slices.ContainsFunc(report.installs(), func(i string) bool { return strings.HasPrefix(i, name+" ") }) || report.refusals() > 0 {
			t.Errorf("want %s and no refusal in %+v", name, report.Activity)
		}
	}
}

// These have thousands of files each, and wheels of many megabytes.
func TestIntegrationTheRealIndexOfPip(t *testing.T) {
	t.Parallel()
	needVM(t)
	flags := realIndex(t, "pip", "https://pypi.org/simple", "six/", "sh", "-c",
		"printenv PIP_INDEX_URL || pip config get install.index-url || pip config get global.index-url")
	output, report := installing(t, `pip install --no-compile --progress-bar off numpy boto3 &&
		python3 -c 'import numpy, boto3; print("sum", numpy.arange(10).sum(), "s3" in boto3.Session().get_available_services())'`,
		append(flags, "--image", debianImage(t, "python3-pip", "libstdc++6"), "--timeout", "25m")...)
	requireAll(t, "pip's output", output, "sum 45 True")
	requireInstalls(t, report, "numpy", "boto3", "botocore")
}

// The long form of its page, which an age needs, has over ten megabytes.
func TestIntegrationTheRealIndexOfNPM(t *testing.T) {
	t.Parallel()
	needVM(t)
	flags := realIndex(t, "npm", "https://registry.npmjs.org", "ms", "npm", "config", "get", "registry")
	output, report := installing(t, `npm install typescript@5 @types/node@20 && node -p 'require("typescript").transpile("let n: number = 1")'`,
		append(flags, "--image", debianImage(t, "npm"), "--package-min-age", "7d", "--timeout", "25m")...)
	requireAll(t, "npm's output", output, "var n = 1;")
	requireInstalls(t, report, "typescript", "@types/node")
}
