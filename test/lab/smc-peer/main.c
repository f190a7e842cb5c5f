/*
 * smc-peer drives the Linux kernel's AF_SMC sockets for interop tests.
 *
 * It moves a known byte pattern over a connection, checks what arrives, and
 * asks the kernel whether the socket really uses SMC. It also sets the
 * kernel's user EID and pnet tables. Run it without arguments for usage.
 */
#include "peer.h"

#include <netdb.h>
#include <signal.h>
#include <sys/wait.h>

struct options opt = { .bytes = 1024, .chunk = 65536, .conns = 1 };

_Noreturn void usage(void)
{
	fputs("usage: smc-peer serve PORT ROLE [options]\n"
	      "       smc-peer dial ADDRESS PORT ROLE [options]\n"
	      "       smc-peer ueid NAME|-              add a user EID, or remove all\n"
	      "       smc-peer pnet NAME NETDEV IBDEV   put a device pair in a pnet\n"
	      "       smc-peer links                    list the kernel's SMC-R links\n"
	      "roles: echo     send back what arrives, until EOF\n"
	      "       sink     check the pattern, until EOF\n"
	      "       source   send the pattern, then close\n"
	      "       check    send the pattern, half close, check the echo until EOF\n"
	      "       abort    wait for data, then close without reading it\n"
	      "options: -n BYTES  pattern length for source and check (1024)\n"
	      "         -w BYTES  size of each write (65536)\n"
	      "         -c COUNT  connections, open at the same time (1)\n"
	      "         -b BYTES  SO_SNDBUF and SO_RCVBUF\n"
	      "         -g MS     pause after each write\n"
	      "         -d MS     pause before the first read or write\n"
	      "         -u        send the last byte of each write as urgent data\n"
	      "         -p MS     pause before close\n"
	      "         -l ADDR   address to listen on (0.0.0.0)\n"
	      "         -f        accept a fallback to TCP\n"
	      "exit: 1 I/O error, 2 usage, 3 fell back to TCP, 4 wrong content\n",
	      stderr);
	exit(EXIT_USAGE);
}

_Noreturn void die(const char *what)
{
	fprintf(stderr, "smc-peer: %s: %s\n", what, strerror(errno));
	exit(EXIT_IO);
}

static uint64_t number(const char *text, uint64_t min, uint64_t max)
{
	char *end;
	uint64_t n = strtoull(text, &end, 10);

	if (end == text || *end || *text == '-' || n < min || n > max)
		usage();
	return n;
}

static int smc_socket(int family)
{
	/* The protocol argument picks the address family: 0 is IPv4, 1 is IPv6. */
	int fd = socket(AF_SMC, SOCK_STREAM, family == AF_INET6);

	if (fd < 0)
		die("socket(AF_SMC)");
	if (opt.buffer && (setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &opt.buffer, sizeof(int)) < 0 ||
			   setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &opt.buffer, sizeof(int)) < 0))
		die("set buffer size");
	return fd;
}

static struct addrinfo *parse_address(const char *host, const char *port)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM,
				  .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV };
	struct addrinfo *ai;

	number(port, 1, 65535);
	if (getaddrinfo(host, port, &hints, &ai) != 0)
		usage();
	return ai;
}

static struct mode announce(int fd, int index)
{
	struct mode m = socket_mode(fd);

	printf("conn=%d %s\n", index, m.text);
	return m;
}

/* hand_off gives a connection to a child process. */
static void hand_off(int fd, int index, struct mode mode)
{
	pid_t pid = fork();

	if (pid < 0)
		die("fork");
	if (pid == 0) {
		/* A copy of another connection's descriptor would delay its close. */
		if (dup2(fd, 3) < 0)
			die("dup2");
		closefrom(4);
		exit(converse(3, index, mode));
	}
	close(fd);
}

/* collect waits for all children and returns the highest exit code. */
static int collect(void)
{
	int worst = 0, status;

	while (wait(&status) > 0) {
		int code = WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_IO;

		if (code > worst)
			worst = code;
	}
	return worst;
}

/* post_listening creates the file that "lab-wait port-PORT" waits for. */
static void post_listening(const char *port)
{
	const char *dir = getenv("LAB_DIR");
	char *path;
	FILE *f;

	printf("listening port=%s\n", port);
	if (!dir)
		return;
	if (asprintf(&path, "%s/port-%s", dir, port) < 0 || !(f = fopen(path, "w")))
		die("create the port file");
	fclose(f);
	free(path);
}

static int serve(const char *host, const char *port)
{
	struct addrinfo *ai = parse_address(host, port);
	int listener = smc_socket(ai->ai_family), on = 1;

	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) < 0 ||
	    bind(listener, ai->ai_addr, ai->ai_addrlen) < 0 || listen(listener, MAX_CONNS) < 0)
		die("listen");
	post_listening(port);
	for (int i = 1; i <= opt.conns; i++) {
		int fd = accept(listener, NULL, NULL);

		if (fd < 0)
			die("accept");
		hand_off(fd, i, announce(fd, i));
	}
	close(listener);
	return collect();
}

/* dial opens every connection before using any, so each gets its own buffer. */
static int dial(const char *host, const char *port)
{
	static struct mode modes[MAX_CONNS];
	static int fds[MAX_CONNS];
	struct addrinfo *ai = parse_address(host, port);

	for (int i = 0; i < opt.conns; i++) {
		fds[i] = smc_socket(ai->ai_family);
		if (connect(fds[i], ai->ai_addr, ai->ai_addrlen) < 0)
			die("connect");
		modes[i] = announce(fds[i], i + 1);
	}
	for (int i = 0; i < opt.conns; i++)
		hand_off(fds[i], i + 1, modes[i]);
	return collect();
}

int main(int argc, char **argv)
{
	const char *local = "0.0.0.0";

	setvbuf(stdout, NULL, _IOLBF, 0);
	signal(SIGPIPE, SIG_IGN);
	for (int c; (c = getopt(argc, argv, "n:w:c:b:g:d:p:l:fu")) != -1;) {
		switch (c) {
		case 'n': opt.bytes = number(optarg, 0, INT64_MAX); break;
		case 'w': opt.chunk = number(optarg, 1, MAX_CHUNK); break;
		case 'c': opt.conns = number(optarg, 1, MAX_CONNS); break;
		case 'b': opt.buffer = number(optarg, 1, INT32_MAX); break;
		case 'g': opt.gap_ms = number(optarg, 0, INT32_MAX); break;
		case 'p': opt.hold_ms = number(optarg, 0, INT32_MAX); break;
		case 'd': opt.delay_ms = number(optarg, 0, INT32_MAX); break;
		case 'u': opt.urgent = true; break;
		case 'l': local = optarg; break;
		case 'f': opt.allow_fallback = true; break;
		default: usage();
		}
	}
	argc -= optind;
	argv += optind;

	if (argc == 2 && strcmp(argv[0], "ueid") == 0) {
		set_ueid(argv[1]);
		return 0;
	}
	if (argc == 4 && strcmp(argv[0], "pnet") == 0) {
		set_pnet(argv[1], argv[2], argv[3]);
		return 0;
	}
	if (argc == 1 && strcmp(argv[0], "links") == 0) {
		list_links();
		return 0;
	}
	if (argc < 3)
		usage();
	opt.role = argv[argc - 1];
	if (!is_role("echo") && !is_role("sink") && !is_role("source") && !is_role("check") &&
	    !is_role("abort"))
		usage();
	fill_tables();
	if (argc == 3 && strcmp(argv[0], "serve") == 0)
		return serve(local, argv[1]);
	if (argc == 4 && strcmp(argv[0], "dial") == 0)
		return dial(argv[1], argv[2]);
	usage();
}
