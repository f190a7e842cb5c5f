// libc's ways to make, copy, change and close descriptors.
#include "wrap.h"

#include <linux/tcp.h>

static bool is_tcp(int domain, int type, int protocol)
{
	return (domain == AF_INET || domain == AF_INET6) && (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM &&
	       (protocol == 0 || protocol == IPPROTO_TCP);
}

// A socket is followed from the start, because it can join an epoll set before it connects.
WRAP(int, socket, int domain, int type, int protocol)
{
	int fd = REAL(socket)(domain, type, protocol);
	if (is_tcp(domain, type, protocol))
		track(fd, CONN);
	else
		forget(fd);
	return fd;
}

static int get_option(int fd, int level, int option)
{
	int value = -1;
	socklen_t len = sizeof value;
	SYS(getsockopt, fd, level, option, &value, &len);
	return value;
}

static int accepted(int fd)
{
	if (fd < 0 || !settings.active)
		return fd;
	if (get_option(fd, SOL_SOCKET, SO_PROTOCOL) != IPPROTO_TCP) {
		forget(fd);
		return fd;
	}
	track(fd, CONN);
	if (settings.eager)
		hurry(fd);
	return fd;
}

WRAP(int, accept, int fd, struct sockaddr *from, socklen_t *len) { return accepted(REAL(accept)(fd, from, len)); }

WRAP(int, accept4, int fd, struct sockaddr *from, socklen_t *len, int flags)
{
	return accepted(REAL(accept4)(fd, from, len, flags));
}

WRAP(int, listen, int fd, int backlog)
{
	int result = REAL(listen)(fd, backlog);
	if (result == 0)
		give_back(fd, REASON_NONE);
	return result;
}

WRAP(int, connect, int fd, const struct sockaddr *to, socklen_t len)
{
	if (kind_of(fd) == CONN && to && len >= sizeof to->sa_family && to->sa_family == AF_UNSPEC)
		give_back(fd, REASON_FEATURE);
	int result = REAL(connect)(fd, to, len);
	if (settings.eager) {
		CONN_OF(c, fd);
		if (c)
			advance(c, fd);
	}
	return result;
}

WRAP(int, shutdown, int fd, int how)
{
	CONN_OF(c, fd);
	if (c && (how == SHUT_WR || how == SHUT_RDWR)) {
		KEEP_ERRNO;
		lock(&table_lock);
		if (c->state != ATTACHED)
			stay_plain(c);
		unlock(&table_lock);
		if (still_attached(c, fd)) {
			c->tx.control->orderly = 1;
			freeze(c, TX, REASON_SHUTDOWN);
		}
	}
	return REAL(shutdown)(fd, how);
}

WRAP(int, close, int fd)
{
	if (kind_of(fd) == HIDDEN)
		return fail(EBADF);
	forget(fd);
	return REAL(close)(fd);
}
ALSO(close, __close);

WRAP(int, close_range, unsigned first, unsigned last, int flags) { return close_visible(first, last, flags); }

WRAP(void, closefrom, int first)
{
	if (close_visible((unsigned)MAX(first, 0), UINT_MAX, 0) < 0)
		for (long fd = MAX(first, 0), end = sysconf(_SC_OPEN_MAX); fd < end; fd++)
			wrap_close((int)fd);
}

// A vfork child cannot record a copy, and is about to exec anyway.
static void before_copy(int fd, int target)
{
	if (kind_of(fd) != CONN)
		return;
	if (target >= 0 && target <= STDERR_FILENO)
		give_back(fd, REASON_STDIO);
	else if (in_vfork())
		give_back(fd, REASON_EXEC);
}

static int after_copy(int fd, int copy)
{
	track_copy(fd, copy);
	if (copy >= MAX_FDS)
		give_back(fd, REASON_RESOURCES);
	else if (copy >= 0 && copy <= STDERR_FILENO)
		give_back(copy, REASON_STDIO);
	return copy;
}

WRAP(int, dup, int fd)
{
	before_copy(fd, -1);
	return after_copy(fd, REAL(dup)(fd));
}

WRAP(int, dup2, int fd, int target)
{
	before_copy(fd, target);
	return evict_hidden(target) ? after_copy(fd, REAL(dup2)(fd, target)) : fail(EMFILE);
}

WRAP(int, dup3, int fd, int target, int flags)
{
	before_copy(fd, target);
	return evict_hidden(target) ? after_copy(fd, REAL(dup3)(fd, target, flags)) : fail(EMFILE);
}

WRAP(int, fcntl, int fd, int command, ...)
{
	va_list args;
	va_start(args, command);
	void *argument = va_arg(args, void *);
	va_end(args);
	if (kind_of(fd) == HIDDEN)
		return fail(EBADF);
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC) {
		before_copy(fd, -1);
		return after_copy(fd, REAL(fcntl)(fd, command, argument));
	}
	if (command == F_SETFL && (intptr_t)argument & O_ASYNC)
		give_back(fd, REASON_FEATURE);
	return REAL(fcntl)(fd, command, argument);
}
ALSO(fcntl, fcntl64);

WRAP(int, ioctl, int fd, unsigned long request, ...)
{
	va_list args;
	va_start(args, request);
	void *argument = va_arg(args, void *);
	va_end(args);
	if (request == FIOASYNC)
		give_back(fd, REASON_FEATURE);
	CONN_OF(c, fd);
	if (!c || request != FIONREAD || !still_attached(c, fd))
		return REAL(ioctl)(fd, request, argument);
	lock(&c->shared->rx_lock);
	int result = (int)SYS(ioctl, fd, request, argument);
	if (result == 0 && (uint64_t)*(int *)argument >= rx_before(c))
		*(int *)argument += (int)MIN(rx_unread(c), c->rx.size);
	unlock(&c->shared->rx_lock);
	return result;
}

// These options change what a read or a wait returns.
static bool needs_tcp(int level, int option)
{
	if (level == IPPROTO_TCP)
		return option == TCP_ULP || option == TCP_REPAIR || option == TCP_INQ || option == TCP_ZEROCOPY_RECEIVE;
	return level == SOL_SOCKET &&
	       (option == SO_RCVLOWAT || option == SO_PEEK_OFF || option == SO_ZEROCOPY || option == SO_TIMESTAMP ||
		option == SO_TIMESTAMPNS || option == SO_TIMESTAMPING || option == SO_ATTACH_FILTER);
}

WRAP(int, setsockopt, int fd, int level, int option, const void *value, socklen_t len)
{
	if (needs_tcp(level, option))
		give_back(fd, REASON_FEATURE);
	return REAL(setsockopt)(fd, level, option, value, len);
}

WRAP(int, getsockopt, int fd, int level, int option, void *value, socklen_t *len)
{
	if (level == IPPROTO_TCP && option == TCP_ZEROCOPY_RECEIVE)
		give_back(fd, REASON_FEATURE);
	int result = REAL(getsockopt)(fd, level, option, value, len);
	if (result < 0 || level != SOL_SOCKET || option != SO_ERROR || *len != sizeof(int))
		return result;
	CONN_OF(c, fd);
	if (c && c->state == ATTACHED && atomic_exchange(&c->shared->reset, false))
		*(int *)value = ECONNRESET;
	return result;
}

WRAP(FILE *, fdopen, int fd, const char *mode)
{
	give_back(fd, REASON_STDIO);
	return REAL(fdopen)(fd, mode);
}
