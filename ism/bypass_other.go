//go:build !amd64

package ism

const canBypass = false

func bypass(dst, src []byte) { copy(dst, src) }
