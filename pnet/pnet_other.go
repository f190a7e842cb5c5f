//go:build !linux

package pnet

import (
	"errors"
	"fmt"
	"net/netip"
)

var errSystem = fmt.Errorf("PNET-IDs need Linux: %w", errors.ErrUnsupported)

// List needs Linux.
func List() ([]Entry, error) { return nil, errSystem }

// Add needs Linux.
func Add(Entry) error { return errSystem }

// Delete needs Linux.
func Delete(string) error { return errSystem }

// Flush needs Linux.
func Flush() error { return errSystem }

// Read needs Linux.
func Read(map[string]string) (*Host, error) { return nil, errSystem }

// FindRoute needs Linux.
func FindRoute(_, _ netip.Addr) (Route, error) { return Route{}, errSystem }

// A Watcher needs Linux.
type Watcher struct{ Host, Routes <-chan struct{} }

// Watch needs Linux.
func Watch() (*Watcher, error) { return nil, errSystem }

// Close does nothing.
func (*Watcher) Close() {}
