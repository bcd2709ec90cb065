package terms

import (
	"math"

	d "github.com/cloister/cloister/policies/document"
)

// Schemas returns those of what Read and ReadExample read, with their parts defined in root.
func Schemas(root *d.Schema, hex, rules d.Schema) (conditions, example d.Schema) {
	anything, unset, text, flag := d.Words("any"), d.Words("unset"), d.TextSchema, d.BoolSchema
	choice := func(value d.Schema) d.Schema { return d.Either(anything, d.Some(d.Either(unset, value))) }
	table := func(value d.Schema) d.Schema { return d.Either(anything, d.Table(value)) }
	broker := root.Define("broker", d.Either(hex, d.Matching(`^[0-9a-fA-F]{64}/`+tenantSyntax+`$`)))
	folder, recipient, source := d.Matching("^/"), d.Matching(ageRecipient.String()), d.Either(d.Words(localSecret), broker)
	digest := root.Define("digest", d.Either(hex, d.Matching(`^(tree-)?sha256:[0-9a-fA-F]{64}$`)))
	words := d.Array(text)

	input := d.Object(d.Keys{
		"code":       text.About("The name of an input with fixed content"),
		"data":       text.About(`The name of an input with any content, or a pattern such as "*.csv"`),
		"sealed":     text.About("The name of an input that is sealed under key"),
		"key":        text.About("The name of the sealing key"),
		"broker":     broker.About("The public key of the broker that has the sealing key, or KEY/TENANT"),
		"digest":     d.Some(digest).About(`What sha256sum prints for a file, or what "cloister policy init" writes for a folder`),
		"executable": flag.About("Code must have its execute bit, and data may"),
		"folder":     flag.About("The data may be a folder"),
		"optional":   flag.About("The input may be absent"),
		"read_only":  flag.About("It must be given with :ro"),
	})
	input.OneOf = []d.Schema{{Required: []string{"code", "digest"}}, {Required: []string{"data"}}, {Required: []string{"sealed", "key", "broker"}}}
	givenInput := d.Object(d.Keys{"name": text, "digest": digest, "executable": flag, "key": text, "broker": hex, "folder": flag, "read_only": flag}, "name")
	spans, values, required := limitSchemas(root)

	shared := d.Keys{
		"egress":      root.Define("egress", egressSchema()),
		"network":     root.Define("network", networkSchema(hex)),
		"packages":    root.Define("packages", packagesSchema(root, hex)),
		"interactive": flag.About("The job's owner may send more than the manifest shows"),
		"terminal":    flag.About("The job may have a terminal"),
		"restore":     flag.About("The job may start from a checkpoint"),
	}
	conditions = d.Object(d.Keys{
		"image":           choice(hex).About(`Root hashes from "cloister image hash"`),
		"command":         d.Either(anything, words, d.Array(words)).About("A list of words, or a list of such lists. [] is the image's own command"),
		"skip_entrypoint": choice(flag).About("True for a job run with --entrypoint"),
		"workdir":         choice(folder).About("The folders in which the command may start"),
		"env":             table(d.Some(text)).About("The only variables that may be set, each with its values, any or unset"),
		"inputs":          d.Either(anything, d.List(root.Define("input", input))).About("The only files and folders that the job may bring"),
		"secrets":         table(choice(source)).About("Each secret, with the key of the broker that releases it, or KEY/TENANT, or local"),
		"recipients": d.Either(choice(recipient), d.Object(d.Keys{"all_of": d.Some(recipient)}, "all_of")).
			About("Output must be sealed, and only to these age keys: to some of a list, or to all_of them"),
		"limits":   d.Either(anything, d.Object(spans, required...)).About("For each limit a value, {min: , max: } or any"),
		"writable": choice(folder).About("The folders that --writable may name"),
		"labels":   table(d.Some(text)).About("The only labels that may be set, each with its values, any or unset"),
		"owner":    choice(hex).About("The Ed25519 keys of the only owners"),
		"rules":    rules,
	}, "image", "command", "limits")
	example = d.Object(d.Keys{
		"image": hex, "command": words, "skip_entrypoint": flag, "workdir": folder, "env": d.Table(text),
		"inputs": d.List(d.Either(text, root.Define("givenInput", givenInput))), "secrets": d.Table(source), "recipients": d.List(recipient),
		"limits": d.Object(values), "writable": d.List(folder), "labels": d.Table(text), "owner": hex,
	})
	for key, schema := range shared {
		conditions.Properties[key], example.Properties[key] = schema, schema
	}
	return conditions, example
}

func limitSchemas(root *d.Schema) (spans, values d.Keys, required []string) {
	count, unset := d.Number(0, math.MaxInt32), d.Words("unset")
	values = d.Keys{
		"cpus": count, "memory": d.SizeSchema, "disk": d.SizeSchema, "pids": count,
		"timeout": d.Either(unset, d.DurationSchema), "cpu_time": d.Either(unset, d.DurationSchema), "max_output": d.Either(unset, d.SizeSchema),
	}
	spans = d.Keys{}
	for _, dim := range dimensions {
		value := root.Define(dim.key, values[dim.key])
		values[dim.key], spans[dim.key] = value, d.Either(d.Words("any"), value, d.Object(d.Keys{"min": value, "max": value}).NotEmpty())
		if !dim.optional {
			required = append(required, dim.key)
		}
	}
	return spans, values, required
}

func egressSchema() d.Schema {
	destination := d.Matching(`^\S+:[0-9]+$`)
	return d.List(d.Either(destination, d.Object(d.Keys{
		"to":           destination.About("HOST:PORT"),
		"host_visible": d.BoolSchema.About("The host may read this traffic"),
		"methods":      d.Some(d.TextSchema).About("The only HTTP methods"),
		"path":         d.TextSchema.About("The only path, with all below it"),
	}, "to"))).About("The only places to which the job may connect")
}

func networkSchema(hex d.Schema) d.Schema {
	most := d.Either(d.Words("any"), d.SizeSchema).About("The job must have this cap or a lower one")
	credential := d.Object(d.Keys{"host": d.TextSchema, "header": d.TextSchema, "scheme": d.TextSchema}, "host")
	return d.Object(d.Keys{
		"credentials":  d.Table(credential).About("For each secret, the one host and header in which it must be sent"),
		"roots":        d.Some(hex).About("SHA-256 fingerprints of the certificates that --trust-root may add"),
		"max_upload":   most,
		"max_download": most,
	}).About("Credentials, extra roots and byte caps")
}

func packagesSchema(root *d.Schema, hex d.Schema) d.Schema {
	names := d.Some(d.TextSchema)
	index := d.Object(d.Keys{
		"index":   d.Matching("^https://").About("The URL of the index"),
		"hosts":   names.About("Other hosts on which it may keep files"),
		"allow":   names.About("The only packages, or any"),
		"deny":    names.About("Packages that the job must deny"),
		"trust":   names.About("Near misses of popular names that the job may trust"),
		"lock":    hex.About(`The digest of the job's lock, from "cloister policy init"`),
		"min_age": d.Either(d.Matching(`^[0-9]+d$`), d.DurationSchema).About("The job's minimum age must be this or more"),
	}, "index")
	index.AnyOf = []d.Schema{{Required: []string{"allow"}}, {Required: []string{"lock"}}}
	index = root.Define("index", index)
	return d.Object(d.Keys{"pip": index, "npm": index}).About("What the package gate may let through")
}
