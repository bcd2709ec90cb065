//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// jailedSpec is the jailer's copy, for a user who cannot reach the original.
const jailedSpec = "api.yaml"

// A spec is as much of Swagger as Firecracker's description uses. A nil one allows all.
type spec struct {
	Paths map[string]map[string]struct {
		Parameters []struct {
			In     string
			Schema schema
		}
	}
	Definitions map[string]schema
}

type schema struct {
	Ref              string `yaml:"$ref"`
	Type             string
	Required, Enum   []string
	Properties       map[string]schema
	Minimum, Maximum *int64
}

func loadSpec() (s *spec, err error) {
	if specFile == "" {
		return nil, nil
	}
	data, err := os.ReadFile(jailedSpec)
	if err != nil {
		data, err = os.ReadFile(specFile)
	}
	if err == nil {
		err = yaml.Unmarshal(data, &s)
	}
	return s, err
}

func (s *spec) check(method, target string, body []byte) error {
	if s == nil {
		return nil
	}
	for route, operations := range s.Paths {
		operation, ok := operations[strings.ToLower(method)]
		if match, _ := path.Match(regexp.MustCompile(`{.*}`).ReplaceAllString(route, "*"), target); !match || !ok {
			continue
		}
		for _, p := range operation.Parameters {
			if p.In == "body" {
				return s.validate("body", p.Schema, body)
			}
		}
		if len(body) > 0 {
			return fmt.Errorf("%s %s takes no body", method, target)
		}
		return nil
	}
	return fmt.Errorf("the API has no %s %s", method, target)
}

func (s *spec) validate(name string, want schema, value json.RawMessage) (err error) {
	if want.Ref != "" {
		want = s.Definitions[path.Base(want.Ref)]
	}
	ok := string(value) != "null"
	switch want.Type {
	case "boolean":
		err = json.Unmarshal(value, new(bool))
	case "integer":
		var n int64
		err = json.Unmarshal(value, &n)
		ok = ok && (want.Minimum == nil || n >= *want.Minimum) && (want.Maximum == nil || n <= *want.Maximum)
	case "string":
		var text string
		err = json.Unmarshal(value, &text)
		ok = ok && (want.Enum == nil || slices.Contains(want.Enum, text))
	case "object":
		var fields map[string]json.RawMessage
		err = json.Unmarshal(value, &fields)
		for _, field := range want.Required {
			if fields[field] == nil {
				return fmt.Errorf("%s lacks %s", name, field)
			}
		}
		for field, value := range fields {
			if err := s.validate(name+"."+field, want.Properties[field], value); err != nil {
				return err
			}
		}
	default:
		return fmt.Errorf("%s is unknown", name)
	}
	if err != nil || !ok {
		return fmt.Errorf("%s may not be %s", name, value)
	}
	return nil
}
