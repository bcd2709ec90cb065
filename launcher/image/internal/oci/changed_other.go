//go:build !unix

package oci

import "os"

func lastChange(*os.File) (string, error) { return "", nil }
