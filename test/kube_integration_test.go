//go:build integration

package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"
)

const (
	chart      = "../docs/deploy/cloister"
	everything = "testdata/kube/everything.yaml"
)

func TestIntegrationKubernetes(t *testing.T) {
	needVM(t)
	t.Parallel()
	c := startCluster(t)
	c.namespace(t, "cloister", "restricted")
	t.Run("the pods at work", c.podsAtWork)
	t.Run("mistaken values", c.mistakenValues)
	t.Run("admission", c.admission)
}

func (c *cluster) render(settings string, flags ...string) *exec.Cmd {
	return c.command("helm", append([]string{"template", "cloister", chart, "--kube-version", "1.30.0", "-f", everything, "--set", settings}, flags...)...)
}

func (c *cluster) mistakenValues(t *testing.T) {
	for setting, want := range map[string]string{
		"runner.hardware=": "runner.hardware must be", "runner.hardware=sev": "/runner/hardware", "runner.replica=2": "'replica'", "runner.memory=8G": "/runner/memory",
		"image.reference=": "image.reference must", "broker.trustCluster=false": "can read every secret", "networkPolicy.postgres=null": "networkPolicy.postgres must",
		"broker.postgres.url=postgres://broker:password@db/keys": "/broker/postgres/url",
	} {
		wantFailure(t, c.render("runner.hardware=snp,"+setting), 1, want)
	}
	// A rule with no peer would let everyone in.
	policies := succeed(t, c.render("runner.hardware=snp", "--set-json", `networkPolicy.clients=[],networkPolicy.monitoring=[],networkPolicy.dns=[],networkPolicy.internet=[]`, "-s", "templates/network.yaml"))
	if strings.Contains(policies, "from:") || strings.Contains(policies, "to: []") || strings.Count(policies, "policyTypes: [Ingress, Egress]") != 2 {
		t.Errorf("empty lists give\n%s", policies)
	}
}

// admission has the API server judge each kind of node's manifests, and the pod that they would make.
func (c *cluster) admission(t *testing.T) {
	c.namespace(t, "strict", "restricted")
	c.namespace(t, "open", "privileged")
	apply := func(namespace, manifests string) *exec.Cmd {
		return c.kubectl(manifests, "create", "-n", namespace, "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-")
	}
	succeed(t, c.kubectl("", "create", "serviceaccount", "cloister-runner", "-n", "strict"))
	succeed(t, c.command("helm", "lint", "--strict", chart, "--kube-version", "1.30.0", "-f", everything, "--set", "runner.hardware=tdx"))
	for hardware, devices := range map[string]int{"none": 0, "kvm": 1, "snp": 2, "tdx": 1} {
		namespace := map[bool]string{true: "open", false: "strict"}[hardware == "tdx"]
		manifests := succeed(t, c.render(fmt.Sprintf("runner.hardware=%s,runner.storage.persistent=%t", hardware, hardware != "kvm"), "-n", namespace))
		// The one that the pod below needs is there already.
		succeed(t, apply(namespace, strings.Replace(manifests, "kind: ServiceAccount\nmetadata:\n  name: cloister-runner", "kind: ServiceAccount\nmetadata:\n  name: another", 1)))
		if got := strings.Count(manifests, "devices.kubevirt.io/"); got != devices {
			t.Errorf("%s asks for %d devices", hardware, got)
		}
		runner := templateOf(t, manifests, "cloister-runner")
		for _, template := range []string{runner, templateOf(t, manifests, "cloister-broker")} {
			// This machine cannot start them all, but it can read their flags.
			var p pod
			_ = json.Unmarshal([]byte(template), &p) // a quantity may be a number
			if args := p.Spec.Containers[0].Args; !strings.Contains(succeed(t, exec.Command(filepath.Join(binDir, "cloister"), append(args, "--help")...)), "--monitor") {
				t.Errorf("%q is no server", args)
			}
		}
		switch hardware {
		case "tdx":
			// Its socket is all that keeps it from the strictest level.
			wantFailure(t, apply("strict", runner), 1, `violates PodSecurity "restricted:latest": restricted volume types (volume "qgs" uses restricted volume type "hostPath")`+"\n")
		case "kvm":
			succeed(t, apply("strict", runner))
			wantFailure(t, apply("strict", strings.Replace(runner, `"allowPrivilegeEscalation":false`, `"allowPrivilegeEscalation":true`, 1)), 1, "violates PodSecurity")
			wantFailure(t, apply("strict", strings.Replace(runner, "readOnlyRootFilesystem", "readOnlyRoot", 1)), 1, "unknown field")
		}
	}
}

// templateOf returns, in JSON, the pod of the StatefulSet of that name.
func templateOf(t *testing.T, manifests, name string) string {
	for decoder := yaml.NewDecoder(strings.NewReader(manifests)); ; {
		var object struct {
			Kind     string
			Metadata struct{ Name string }
			Spec     struct{ Template struct{ Spec map[string]any } }
		}
		if check(t, decoder.Decode(&object)); object.Kind != "StatefulSet" || object.Metadata.Name != name {
			continue
		}
		spec := object.Spec.Template.Spec
		// As the StatefulSet's controller would.
		if volumes, _ := spec["volumes"].([]any); !strings.Contains(fmt.Sprint(volumes), "name:home") {
			spec["volumes"] = append(volumes, map[string]any{"name": "home", "persistentVolumeClaim": map[string]string{"claimName": "home"}})
		}
		text, err := json.Marshal(spec)
		check(t, err)
		return `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": ` + string(text) + "}"
	}
}

// podsAtWork follows docs/how-to/kubernetes.md.
func (c *cluster) podsAtWork(t *testing.T) {
	needFirmware(t, "tpm")
	dir, home := t.TempDir(), ownHome(t, t.TempDir())
	database, password, root := startGuardedPostgres(t)
	hosts := filepath.Join(dir, "hosts")
	check(t, os.WriteFile(hosts, []byte("127.0.0.1 localhost\n"), 0o600))
	cloister := func(args string, more ...string) *exec.Cmd {
		cmd := exec.Command("bwrap", slices.Concat([]string{"--dev-bind", "/", "/", "--ro-bind", hosts, "/etc/hosts", filepath.Join(binDir, "cloister")}, strings.Fields(args), more)...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "CLOISTER_HOME="+home, "NO_PROXY=.svc", "PGPASSWORD="+password, "PGSSLROOTCERT="+root)
		return cmd
	}
	do := func(args string, more ...string) string { t.Helper(); return succeed(t, cloister(args, more...)) }
	save := func(name, text string) { check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600)) }

	config := do("serve init --url https://cloister-runner.cloister.svc:7444")
	do("serve export shared --simulate")
	do("keys init --master-key file:master.key --store", database)
	c.secret(t, "cloister-runner", "--from-file="+filepath.Join(dir, "shared"))
	c.secret(t, "cloister-master-key", "--from-file="+filepath.Join(dir, "master.key"))
	c.secret(t, "cloister-postgres", "--from-literal=password="+password)
	c.secret(t, "ca", "--from-file="+root)
	save("values.yaml", fmt.Sprintf(`{image: {reference: "cloister:test"}, podIPOnly: true, runner: {hardware: none, replicas: 2, cpus: 1, memory: 1Gi, drainSeconds: 300},
  broker: {enabled: true, trustCluster: true, postgres: {url: %q, caSecret: ca}}, networkPolicy: {postgres: [{ipBlock: {cidr: 192.0.2.1/32}}]}}`, database))
	succeed(t, c.command("helm", "install", "cloister", chart, "-f", filepath.Join(dir, "values.yaml")))

	var pods []*pod
	await(t, "the controllers have made four pods", func() bool { pods = get[struct{ Items []*pod }](t, c, "pods").Items; return len(pods) == 4 })
	n := newNode(t, c)
	for _, p := range pods {
		n.start(t, p)
	}
	save("hosts", "127.0.0.1 localhost\n"+n.hosts(t, 0))
	await(t, "each budget allows one disruption", func() bool {
		return succeed(t, c.kubectl("", "get", "pdb", "-o", "jsonpath={.items[*].status.disruptionsAllowed}")) == "1 1"
	})

	// A secret goes from a broker's pod to a sandbox on a runner's.
	const broker = " --broker https://cloister-broker.cloister.svc:7443 "
	roots, err := os.ReadFile(filepath.Join(dir, "shared", "roots.pem"))
	check(t, err)
	save("policy.yaml", anyGuestOf(roots, "any"))
	save("salt", "pepper")
	do("keys put salt --policy policy.yaml --file salt")
	save("analyst.token", do("keys token create --scope release"))
	sandbox := do("sandbox create --simulate --secret salt --broker-token-file analyst.token"+broker+"--host", config)
	holder := pods[slices.IndexFunc(pods, func(p *pod) bool { return strings.Contains(p.said.String(), `"vm started"`) })]
	wantFits(t, holder)

	// The VMM has its own filter and Cloister's on top of the pod's, and Landlock if this kernel has it.
	filters := func(pid int) (count int) {
		_, rest, _ := strings.Cut(procFile(pid, "status"), "Seccomp_filters:")
		_, _ = fmt.Sscan(rest, &count)
		return count
	}
	if vmm := childRunning(holder.pid(), "qemu"); filters(vmm) < filters(os.Getpid())+3 {
		t.Errorf("the VMM has %d seccomp filters", filters(vmm))
	}
	if cloister("doctor landlock").Run() == nil {
		succeed(t, n.exec(t, holder, "doctor", "landlock", "unprivileged"))
	}

	// A new token arrives with the Secret.
	save("analyst.json", do("serve token create"))
	wantFailure(t, cloister("serve roots --host analyst.json"), 125, "does not accept the token")
	do("serve export shared")
	c.secret(t, "cloister-runner", "--from-file="+filepath.Join(dir, "shared"))
	for _, p := range pods {
		n.syncSecrets(t, p)
	}
	if got := do("serve roots --host analyst.json"); got != strings.TrimSpace(string(roots)) {
		t.Errorf("the runners have the roots\n%s", got)
	}

	// A pod that is deleted takes no job, is still found for its sandbox, and ends with that.
	succeed(t, c.kubectl("", "delete", "pod", holder.Metadata.Name, "--wait=false"))
	check(t, syscall.Kill(holder.pid(), syscall.SIGTERM))
	holder.said.await(t, `"draining"`)
	if probes := holder.Spec.Containers[0]; holder.passes(probes.ReadinessProbe) || !holder.passes(probes.LivenessProbe) {
		t.Error("a runner that drains must be live, and not ready")
	}
	n.report(t, holder)
	save("hosts", "127.0.0.1 localhost\n"+n.hosts(t, 1))
	if got := do("run --platform tpm --host analyst.json -- echo elsewhere") + " " + do("sandbox exec "+sandbox+" -- cat /run/secrets/salt"); got != "elsewhere pepper" {
		t.Errorf("got %q", got)
	}
	do("sandbox rm " + sandbox)
	check(t, holder.process.Wait())
	if usage := succeed(t, n.exec(t, holder, "serve", "usage")); !regexp.MustCompile(`default +\S+ +1 `).MatchString(usage) {
		t.Errorf("its usage is\n%s", usage)
	}
}

// wantFits holds what a runner says of itself against what its pod is given.
func wantFits(t *testing.T, p *pod) {
	var serving struct{ CPUs, Memory int64 }
	c := p.Spec.Containers[0]
	drain, err := time.ParseDuration(strings.TrimPrefix(c.Args[slices.IndexFunc(c.Args, func(arg string) bool { return strings.HasPrefix(arg, "--drain=") })], "--drain="))
	check(t, errors.Join(err, json.NewDecoder(strings.NewReader(p.said.String())).Decode(&serving)))
	limit, err := strconv.ParseInt(strings.TrimSuffix(c.Resources.Limits["memory"], "Mi"), 10, 64)
	check(t, err)
	if serving.Memory != 1<<30 || limit<<20 <= serving.Memory || fmt.Sprint(serving.CPUs) != c.Resources.Requests["cpu"] {
		t.Errorf("a runner of %+v is given %v", serving, c.Resources)
	}
	if grace := time.Duration(p.Spec.TerminationGracePeriodSeconds) * time.Second; drain != 300*time.Second || grace <= drain {
		t.Errorf("a drain of %v is given %v", drain, grace)
	}
}
