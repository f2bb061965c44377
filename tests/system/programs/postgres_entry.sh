#!/bin/sh -e
# The entry point of a PostgreSQL image, of the usual kind: it starts as root, makes a cluster once and drops its rights.
if [ "$(id -u)" = 0 ]; then
	install -d -m 700 -o postgres "$PGDATA"
	exec setpriv --reuid postgres --regid postgres --init-groups "$0" "$@"
fi
[ -s "$PGDATA/PG_VERSION" ] || initdb --auth trust --no-locale
exec "$@"
