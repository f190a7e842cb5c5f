// Package net holds the tests between two network namespaces, which stand for
// two hosts. They need root and the build tag netns: run make test-net.
package net
