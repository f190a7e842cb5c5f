/* What the parts of smc-peer share. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { EXIT_IO = 1, EXIT_USAGE = 2, EXIT_FALLBACK = 3, EXIT_CORRUPT = 4 };
enum { MAX_CHUNK = 1 << 20, MAX_CONNS = 512 };

extern struct options {
	const char *role;
	uint64_t bytes;
	int chunk, conns, buffer, gap_ms, hold_ms, delay_ms;
	bool allow_fallback, urgent;
} opt;

/* A mode is what the kernel says about a socket. */
struct mode {
	uint64_t inode;
	bool smc;
	char text[160];
};

/* main.c */
_Noreturn void usage(void);
_Noreturn void die(const char *what);

/* netlink.c */
void set_ueid(const char *name);
void set_pnet(const char *name, const char *netdev, const char *ibdev);
void list_links(void);
struct mode socket_mode(int fd);

/* stream.c */
void fill_tables(void);
bool is_role(const char *name);
int converse(int fd, int index, struct mode mode);
