//go:build !linux

package ism

import "errors"

// Open needs Linux.
func Open(string) (Device, error) { return nil, errors.ErrUnsupported }

// SystemEID needs Linux.
func SystemEID() string { return "" }
