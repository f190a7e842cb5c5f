// User is a program in another module.
package main

import (
	"fmt"
	"io"
	"log"

	"github.com/smcnet/smcnet/smc"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func main() {
	l := must(smc.Listen("tcp", "127.0.0.1:0"))
	c := must(smc.Dial("tcp", l.Addr().String()))
	must(io.WriteString(c, "hello"))
	c.Close()
	fmt.Println(c.(*smc.Conn).Info().Mode, string(must(io.ReadAll(must(l.Accept())))))
}
