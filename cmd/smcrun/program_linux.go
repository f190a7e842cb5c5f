package main

import (
	"debug/buildinfo"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	maxInterpreters = 4   // Linux's limit on scripts that run scripts
	maxShebang      = 256 // and on their first line
)

// checkProgram returns why a preloaded library would not see the program's calls.
// What it cannot read, it leaves to exec.
func checkProgram(path string) error {
	subject := "it"
	for range maxInterpreters {
		line, ok := strings.CutPrefix(head(path), "#!")
		line, _, _ = strings.Cut(line, "\n")
		words := strings.Fields(line)
		if !ok || len(words) == 0 {
			break
		}
		path, subject = words[0], fmt.Sprintf("its interpreter %q", words[0])
	}
	if trait := obstacle(path); trait != "" {
		return errors.New(subject + " " + trait)
	}
	return nil
}

func obstacle(path string) string {
	info, err := os.Stat(path)
	if err != nil {
		return ""
	}
	if _, err := unix.Getxattr(path, "security.capability", nil); err == nil && os.Geteuid() != 0 {
		return "has file capabilities, so the loader ignores LD_PRELOAD"
	}
	if info.Mode()&(os.ModeSetuid|os.ModeSetgid) != 0 {
		return "is setuid or setgid, so the loader ignores LD_PRELOAD"
	}
	f, err := elf.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	if _, err := buildinfo.ReadFile(path); err == nil {
		return "is a Go program, which bypasses libc (it can use package smc instead)"
	}
	if !slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return "is statically linked"
	}
	if self, err := elf.Open("/proc/self/exe"); err == nil {
		defer self.Close()
		if f.Class != self.Class || f.Machine != self.Machine {
			return "is built for another architecture"
		}
	}
	return ""
}

func head(path string) string {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, maxShebang))
	return string(text)
}

func isELF(path string) bool { return strings.HasPrefix(head(path), elf.ELFMAG) }
