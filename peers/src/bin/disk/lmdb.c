// LMDB as a dataset's users have it: loaded in order, and read with no lock in one transaction.

#include <lmdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static MDB_env *env;
static MDB_txn *transaction;
static MDB_dbi table;

static void must(int code) {
    if (code) {
        fprintf(stderr, "LMDB: %s\n", mdb_strerror(code));
        abort();
    }
}

static void start(const char *folder, unsigned flags) {
    must(mdb_env_create(&env));
    must(mdb_env_set_mapsize(env, (size_t)1 << 40));
    must(mdb_env_open(env, folder, flags | MDB_NOLOCK, 0600));
    must(mdb_txn_begin(env, NULL, flags & MDB_RDONLY, &transaction));
    must(mdb_dbi_open(transaction, NULL, 0, &table));
}

void begin(const char *folder, bool reads_ahead) {
    start(folder, MDB_RDONLY | (reads_ahead ? 0 : MDB_NORDAHEAD));
}

void end(void) {
    must(mdb_txn_commit(transaction));
    mdb_env_close(env);
}

void fill(const char *folder, char *keys, size_t key_len, size_t count, void *value, size_t len) {
    start(folder, MDB_NOSYNC);
    for (size_t index = 0; index < count; index++) {
        MDB_val key = {key_len, keys + index * key_len}, data = {len, value};
        must(mdb_put(transaction, table, &key, &data, MDB_APPEND));
        if (index % 1000 == 999) {
            must(mdb_txn_commit(transaction));
            must(mdb_txn_begin(env, NULL, 0, &transaction));
        }
    }
    end();
}

// Touches each page of each value.
void batch(char *keys, size_t key_len, size_t count) {
    for (size_t index = 0; index < count; index++) {
        MDB_val key = {key_len, keys + index * key_len}, data;
        must(mdb_get(transaction, table, &key, &data));
        volatile const char *bytes = data.mv_data;
        for (size_t at = 0; at < data.mv_size; at += 4096) bytes[at];
        bytes[data.mv_size - 1];
    }
}
