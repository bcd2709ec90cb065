package store

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// The log has one order, so writers take turns. The number spells "cloister".
	// A broker that freezes during its turn is cut off.
	beginWrite = `BEGIN ISOLATION LEVEL READ COMMITTED;
		SET LOCAL idle_in_transaction_session_timeout = '15s';
		SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
		SELECT pg_advisory_xact_lock(x'636c6f6973746572'::bigint)`
	createTable = `CREATE TABLE IF NOT EXISTS cloister_records (key bytea PRIMARY KEY, value bytea NOT NULL)`
	upsert      = `INSERT INTO cloister_records SELECT * FROM unnest($1::bytea[], $2::bytea[])
		ON CONFLICT (key) DO UPDATE SET value = excluded.value`
	// statementBytes keeps a restore well below the server's limit on one message.
	statementBytes = 16 << 20
)

type postgres struct{ pool *pgxpool.Pool }

// Postgres opens the store in a database, which any number of processes may share.
// It makes its one table if need be.
func Postgres(ctx context.Context, address string) (Store, error) {
	config, implied, err := postgresConfig(address)
	if err != nil {
		return nil, err
	}
	if config.ConnConfig.ConnectTimeout == 0 {
		config.ConnConfig.ConnectTimeout = 10 * time.Second
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	// Asking first lets a broker run as a role that may not create tables.
	var exists bool
	err = pool.QueryRow(ctx, `SELECT to_regclass('cloister_records') IS NOT NULL`).Scan(&exists)
	if err == nil && !exists {
		err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{BeginQuery: beginWrite}, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, createTable)
			return err
		})
	}
	if err != nil {
		if pool.Close(); implied {
			err = fmt.Errorf("%w (a database on another machine needs a trusted certificate: set PGSSLROOTCERT, or name another sslmode in the URL or PGSSLMODE)", err)
		}
		return nil, fmt.Errorf("open PostgreSQL: %w", err)
	}
	return postgres{pool}, nil
}

// postgresConfig reports whether it chose sslmode=verify-full. PostgreSQL's own default
// lets anyone on the way take the password, and answer with old records.
func postgresConfig(address string) (config *pgxpool.Config, implied bool, err error) {
	if config, err = pgxpool.ParseConfig(address); err != nil {
		return nil, false, err
	}
	u, err := url.Parse(address)
	if err != nil || u.Query().Has("sslmode") || os.Getenv("PGSSLMODE") != "" {
		return config, false, err
	}
	elsewhere := func(host string) bool {
		network, _ := pgconn.NetworkAddress(host, 0)
		return network != "unix" && host != "localhost" && !net.ParseIP(host).IsLoopback()
	}
	if c := config.ConnConfig; !elsewhere(c.Host) && !slices.ContainsFunc(c.Fallbacks, func(f *pgconn.FallbackConfig) bool { return elsewhere(f.Host) }) {
		return config, false, nil
	}
	u.RawQuery = strings.TrimPrefix(u.RawQuery+"&sslmode=verify-full", "&")
	config, err = pgxpool.ParseConfig(u.String())
	return config, true, err
}

func (p postgres) View(ctx context.Context, read func(Reader) error) error {
	return pgx.BeginTxFunc(ctx, p.pool, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
		return read(postgresReader{ctx, tx})
	})
}

func (p postgres) Update(ctx context.Context, write func(*Tx) error) error {
	return pgx.BeginTxFunc(ctx, p.pool, pgx.TxOptions{BeginQuery: beginWrite}, func(native pgx.Tx) error {
		tx := newTx(postgresReader{ctx, native})
		if err := write(tx); err != nil {
			return err
		}
		var batch pgx.Batch
		var keys, values, deleted [][]byte
		size := 0
		for key, value := range tx.changes {
			if value == nil {
				deleted = append(deleted, []byte(key))
				continue
			}
			keys, values = append(keys, []byte(key)), append(values, value)
			if size += len(key) + len(value); size > statementBytes {
				batch.Queue(upsert, keys, values)
				keys, values, size = nil, nil, 0
			}
		}
		batch.Queue(upsert, keys, values)
		if len(deleted) > 0 {
			batch.Queue(`DELETE FROM cloister_records WHERE key = ANY($1)`, deleted)
		}
		return native.SendBatch(ctx, &batch).Close()
	})
}

// Erase can do nothing: a client has no way to reach dead rows or the write-ahead log.
func (p postgres) Erase() error { return nil }

func (p postgres) Close() error {
	p.pool.Close()
	return nil
}

type postgresReader struct {
	ctx context.Context
	tx  pgx.Tx
}

func (r postgresReader) Get(key string) (value []byte, err error) {
	err = r.tx.QueryRow(r.ctx, `SELECT value FROM cloister_records WHERE key = $1`, []byte(key)).Scan(&value)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, nil
	}
	return value, err
}

func (r postgresReader) Scan(prefix, after string, limit int) ([]Record, error) {
	// Keys are UTF-8, which has no byte 0xff.
	rows, err := r.tx.Query(r.ctx, `SELECT key, value FROM cloister_records WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3`,
		[]byte(max(prefix, after+"\x00")), []byte(prefix+"\xff"), limit)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (Record, error) {
		var key, value []byte
		err := row.Scan(&key, &value)
		return Record{string(key), value}, err
	})
}
