/* The roles that a connection can play. */
#include "peer.h"

#include <poll.h>

/* Byte i of a stream is i % PERIOD. A prime never lines up with a ring size. */
enum { PERIOD = 251 };

struct stream {
	uint64_t count;
	uint32_t crc; /* CRC-32 (IEEE) of the bytes so far */
};

static uint8_t pattern[MAX_CHUNK + PERIOD];
static uint32_t crc_table[256];

void fill_tables(void)
{
	for (int i = 0; i < opt.chunk + PERIOD; i++)
		pattern[i] = i % PERIOD;
	for (uint32_t i = 0; i < 256; i++) {
		uint32_t c = i;

		for (int bit = 0; bit < 8; bit++)
			c = c & 1 ? c >> 1 ^ 0xedb88320 : c >> 1;
		crc_table[i] = c;
	}
}

static void account(struct stream *s, const uint8_t *p, size_t n)
{
	uint32_t c = ~s->crc;

	for (size_t i = 0; i < n; i++)
		c = crc_table[(c ^ p[i]) & 0xff] ^ c >> 8;
	s->crc = ~c;
	s->count += n;
}

static size_t send_some(int fd, struct stream *tx, const uint8_t *p, size_t n, int flags)
{
	ssize_t sent = send(fd, p, n, flags);

	if (sent < 0 && errno == EAGAIN)
		return 0;
	if (sent < 0)
		die("send");
	account(tx, p, sent);
	if (opt.gap_ms)
		poll(NULL, 0, opt.gap_ms);
	return sent;
}

bool is_role(const char *name)
{
	return strcmp(opt.role, name) == 0;
}

/* After a reset, recv returns 0 and shutdown says ENOTCONN. Only the socket knows why. */
static void check_reset(int fd, const char *what)
{
	int error;

	if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof(error) }) == 0 && error) {
		errno = error;
		die(what);
	}
}

/* converse plays the chosen role on one connection and returns an exit code. */
int converse(int fd, int index, struct mode mode)
{
	static uint8_t buf[MAX_CHUNK];
	struct stream tx = { 0 }, rx = { 0 };
	bool writing = is_role("source") || is_role("check");
	bool reading = !is_role("source");
	bool corrupt = false;

	poll(NULL, 0, opt.delay_ms);
	while (reading || writing) {
		struct pollfd p = { fd, (reading ? POLLIN : 0) | (writing ? POLLOUT : 0), 0 };

		if (poll(&p, 1, -1) < 0)
			die("poll");
		if (is_role("abort"))
			break;
		if (writing && p.revents & (POLLOUT | POLLERR | POLLHUP)) {
			uint64_t left = opt.bytes - tx.count;

			if (left)
				send_some(fd, &tx, pattern + tx.count % PERIOD,
					  left < (uint64_t)opt.chunk ? left : (uint64_t)opt.chunk,
					  MSG_DONTWAIT | (opt.urgent ? MSG_OOB : 0));
			writing = tx.count < opt.bytes;
			if (!writing && is_role("check") && shutdown(fd, SHUT_WR) < 0) {
				check_reset(fd, "shutdown");
				die("shutdown");
			}
		}
		if (reading && p.revents & (POLLIN | POLLERR | POLLHUP)) {
			ssize_t n = recv(fd, buf, opt.chunk, MSG_DONTWAIT);

			if (n < 0 && errno == EAGAIN)
				continue;
			if (n < 0)
				die("recv");
			reading = n > 0;
			if (!reading)
				check_reset(fd, "recv");
			if (is_role("echo"))
				for (ssize_t done = 0; done < n;)
					done += send_some(fd, &tx, buf + done, n - done, 0);
			else if (memcmp(buf, pattern + rx.count % PERIOD, n) != 0)
				corrupt = true;
			account(&rx, buf, n);
		}
	}
	if (is_role("check") && rx.count != tx.count)
		corrupt = true;
	poll(NULL, 0, opt.hold_ms);
	if (close(fd) < 0)
		die("close");
	printf("conn=%d sent=%ju sent_crc=%08x received=%ju received_crc=%08x%s\n", index,
	       (uintmax_t)tx.count, tx.crc, (uintmax_t)rx.count, rx.crc, corrupt ? " CORRUPT" : "");
	if (corrupt)
		return EXIT_CORRUPT;
	return mode.smc || opt.allow_fallback ? 0 : EXIT_FALLBACK;
}
