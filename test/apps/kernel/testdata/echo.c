// Usage: echo ADDRESS PORT OWN-PORT
// Echoes on a connection to ADDRESS, and then on one that it accepts.
#include <arpa/inet.h>
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void echo(int fd)
{
	struct sockaddr_in peer;
	socklen_t len = sizeof peer;
	assert(getpeername(fd, (struct sockaddr *)&peer, &len) == 0);
	char buf[50000];
	ssize_t n, total = 0;
	for (; (n = read(fd, buf, sizeof buf)) > 0; total += n)
		assert(write(fd, buf, (size_t)n) == n);
	assert(n == 0 && close(fd) == 0);
	printf("echoed %zd bytes to %s\n", total, inet_ntoa(peer.sin_addr));
}

int main(int argc, char **argv)
{
	assert(argc == 4);
	setlinebuf(stdout);
	struct sockaddr_in address = {AF_INET, htons(atoi(argv[2])), {inet_addr(argv[1])}};
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	assert(connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
	echo(fd);

	address = (struct sockaddr_in){AF_INET, htons(atoi(argv[3]))};
	fd = socket(AF_INET, SOCK_STREAM, 0);
	assert(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 1) == 0);
	puts("listening");
	echo(accept(fd, NULL, NULL));
}
