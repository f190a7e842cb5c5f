/* The kernel's SMC tables, and its account of links and sockets. */
#include "peer.h"

#include <netinet/in.h>
#include <sys/stat.h>

#include <linux/genetlink.h>
#include <linux/netlink.h>
#include <linux/smc.h>
#include <linux/smc_diag.h>
#include <linux/sock_diag.h>

struct request {
	struct nlmsghdr head;
	char body[512];
};

typedef void reply_fn(const void *body, int len, void *arg);

static void append(struct request *r, const void *data, size_t len)
{
	if (r->head.nlmsg_len + NLMSG_ALIGN(len) > sizeof(*r))
		usage();
	memcpy((char *)r + r->head.nlmsg_len, data, len);
	r->head.nlmsg_len += NLMSG_ALIGN(len);
}

static void append_attr(struct request *r, int type, const void *data, size_t len)
{
	struct nlattr attr = { .nla_len = NLA_HDRLEN + len, .nla_type = type };

	append(r, &attr, sizeof(attr));
	append(r, data, len);
}

static void append_string(struct request *r, int type, const char *s)
{
	append_attr(r, type, s, strlen(s) + 1);
}

/* find_attr returns the payload of one attribute in a list, or NULL. */
static const void *find_attr(const void *list, int len, int type, int *size)
{
	const char *p = list, *end = p + len;

	while (end - p >= NLA_HDRLEN) {
		const struct nlattr *attr = (const void *)p;

		if (attr->nla_len < NLA_HDRLEN || attr->nla_len > end - p)
			break;
		if ((attr->nla_type & NLA_TYPE_MASK) == type) {
			if (size)
				*size = attr->nla_len - NLA_HDRLEN;
			return p + NLA_HDRLEN;
		}
		p += NLA_ALIGN(attr->nla_len);
	}
	return NULL;
}

/* transact sends a request and passes each reply to fn. Errors are fatal. */
static void transact(int protocol, struct request *r, reply_fn *fn, void *arg, const char *what)
{
	static struct nlmsghdr buf[4096];
	int fd = socket(AF_NETLINK, SOCK_RAW, protocol);

	r->head.nlmsg_flags |= NLM_F_REQUEST | NLM_F_ACK;
	if (fd < 0 || send(fd, r, r->head.nlmsg_len, 0) < 0)
		die(what);
	for (;;) {
		ssize_t n = recv(fd, buf, sizeof(buf), 0);

		if (n < 0)
			die(what);
		for (struct nlmsghdr *h = buf; NLMSG_OK(h, n); h = NLMSG_NEXT(h, n)) {
			if (h->nlmsg_type == NLMSG_ERROR || h->nlmsg_type == NLMSG_DONE) {
				errno = -*(int *)NLMSG_DATA(h);
				if (errno > 0)
					die(what);
				close(fd);
				return;
			}
			if (fn)
				fn(NLMSG_DATA(h), h->nlmsg_len - NLMSG_HDRLEN, arg);
		}
	}
}

static struct request generic(int family, int command)
{
	struct request r = { .head = { .nlmsg_len = NLMSG_HDRLEN, .nlmsg_type = family } };
	struct genlmsghdr head = { .cmd = command, .version = 1 };

	append(&r, &head, sizeof(head));
	return r;
}

static void save_family(const void *body, int len, void *arg)
{
	const uint16_t *id = find_attr((const char *)body + GENL_HDRLEN, len - GENL_HDRLEN,
				       CTRL_ATTR_FAMILY_ID, NULL);

	if (id)
		*(int *)arg = *id;
}

static int family_id(const char *name)
{
	struct request r = generic(GENL_ID_CTRL, CTRL_CMD_GETFAMILY);
	int id = 0;

	append_string(&r, CTRL_ATTR_FAMILY_NAME, name);
	transact(NETLINK_GENERIC, &r, save_family, &id, "find the smc netlink family");
	return id;
}

void set_ueid(const char *name)
{
	bool flush = strcmp(name, "-") == 0;
	struct request r = generic(family_id(SMC_GENL_FAMILY_NAME),
				   flush ? SMC_NETLINK_FLUSH_UEID : SMC_NETLINK_ADD_UEID);
	char padded[SMC_MAX_EID_LEN + 1];

	if (!flush) {
		/* The kernel takes exactly 32 characters, filled up with blanks. */
		if (snprintf(padded, sizeof(padded), "%-32s", name) != SMC_MAX_EID_LEN)
			usage();
		append_string(&r, SMC_NLA_EID_TABLE_ENTRY, padded);
	}
	transact(NETLINK_GENERIC, &r, NULL, NULL, "set user EID");
}

void set_pnet(const char *name, const char *netdev, const char *ibdev)
{
	struct request r = generic(family_id(SMCR_GENL_FAMILY_NAME), SMC_PNETID_ADD);
	uint8_t port = 1;

	append_string(&r, SMC_PNETID_NAME, name);
	append_string(&r, SMC_PNETID_ETHNAME, netdev);
	append_string(&r, SMC_PNETID_IBNAME, ibdev);
	append_attr(&r, SMC_PNETID_IBPORT, &port, sizeof(port));
	transact(NETLINK_GENERIC, &r, NULL, NULL, "set pnet");
}

static void print_link(const void *body, int len, void *arg)
{
	static const char *const states[] = { "unused", "inactive", "activating", "active" };
	const void *link = find_attr((const char *)body + GENL_HDRLEN, len - GENL_HDRLEN,
				     SMC_GEN_LINK_SMCR, &len);

	(void)arg;
	if (!link)
		return;

	const uint8_t *id = find_attr(link, len, SMC_NLA_LINK_ID, NULL);
	const uint32_t *state = find_attr(link, len, SMC_NLA_LINK_STATE, NULL);
	const uint32_t *conns = find_attr(link, len, SMC_NLA_LINK_CONN_CNT, NULL);
	const char *dev = find_attr(link, len, SMC_NLA_LINK_IB_DEV, NULL);
	const char *peer = find_attr(link, len, SMC_NLA_LINK_PEER_GID, NULL);

	if (id && state && conns && dev && peer)
		printf("link=%u state=%s dev=%s conns=%u peer=%s\n", *id,
		       *state < 4 ? states[*state] : "unknown", dev, *conns, peer);
}

void list_links(void)
{
	struct request r = generic(family_id(SMC_GENL_FAMILY_NAME), SMC_NETLINK_GET_LINK_SMCR);

	r.head.nlmsg_flags = NLM_F_DUMP;
	transact(NETLINK_GENERIC, &r, print_link, NULL, "list links");
}

static void save_mode(const void *body, int len, void *arg)
{
	const struct smc_diag_msg *msg = body;
	struct mode *m = arg;

	if (msg->diag_inode != m->inode)
		return;
	len -= sizeof(*msg);

	const struct smc_diag_fallback *why = find_attr(msg + 1, len, SMC_DIAG_FALLBACK, NULL);
	const struct smc_diag_conninfo *conn = find_attr(msg + 1, len, SMC_DIAG_CONNINFO, NULL);
	const char *name = msg->diag_mode == SMC_DIAG_MODE_SMCD ? "SMC-D" : "SMC-R";

	m->smc = msg->diag_mode != SMC_DIAG_MODE_FALLBACK_TCP;
	if (!m->smc)
		snprintf(m->text, sizeof(m->text), "mode=TCP reason=0x%08x peer_reason=0x%08x",
			 why ? why->reason : 0, why ? why->peer_diagnosis : 0);
	else
		snprintf(m->text, sizeof(m->text), "mode=%s rmbe=%u peer_rmbe=%u", name,
			 conn ? conn->rmbe_size : 0, conn ? conn->peer_rmbe_size : 0);
}

/* socket_mode finds fd in the kernel's dump of SMC sockets. */
struct mode socket_mode(int fd)
{
	struct request r = { .head = { .nlmsg_len = NLMSG_HDRLEN,
				       .nlmsg_type = SOCK_DIAG_BY_FAMILY,
				       .nlmsg_flags = NLM_F_DUMP } };
	struct smc_diag_req query = { .diag_family = AF_SMC,
				      .diag_ext = 1 << (SMC_DIAG_CONNINFO - 1) };
	struct mode m = { .text = "mode=unknown" };
	struct stat st;

	if (fstat(fd, &st) < 0)
		die("fstat");
	m.inode = st.st_ino;
	append(&r, &query, sizeof(query));
	transact(NETLINK_SOCK_DIAG, &r, save_mode, &m, "query smc_diag");
	return m;
}
