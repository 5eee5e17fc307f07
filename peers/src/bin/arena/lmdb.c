// LMDB's fastest way to read what is current: one read transaction, renewed for each get.

#include <lmdb.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                                  \
    do {                                                             \
        int code = (call);                                           \
        if (code) {                                                  \
            fprintf(stderr, "%s: %s\n", #call, mdb_strerror(code));  \
            abort();                                                 \
        }                                                            \
    } while (0)

static MDB_txn *reader;
static MDB_dbi table;
static char *keys;
static size_t key_len, key_count, next;

// `all` stays valid, and has the keys in the order of the gets. Appending them in sorted order
// fills every page, which makes the smallest tree.
void prepare(const char *folder, char *all, char *sorted, size_t each_len, size_t count,
             void *value, size_t len) {
    MDB_env *env;
    MDB_txn *writer;
    keys = all, key_len = each_len, key_count = count;
    CHECK(mdb_env_create(&env));
    CHECK(mdb_env_set_mapsize(env, (size_t)4 << 30));
    CHECK(mdb_env_open(env, folder, MDB_NOSYNC | MDB_WRITEMAP, 0600));
    CHECK(mdb_txn_begin(env, NULL, 0, &writer));
    CHECK(mdb_dbi_open(writer, NULL, 0, &table));
    for (size_t index = 0; index < count; index++) {
        MDB_val key = {key_len, sorted + index * key_len}, data = {len, value};
        CHECK(mdb_put(writer, table, &key, &data, MDB_APPEND));
    }
    CHECK(mdb_txn_commit(writer));
    CHECK(mdb_txn_begin(env, NULL, MDB_RDONLY, &reader));
    mdb_txn_reset(reader);
}

size_t get(size_t count) {
    for (size_t done = 0; done < count; done++) {
        MDB_val key = {key_len, keys + next * key_len}, data;
        next = next + 1 == key_count ? 0 : next + 1;
        CHECK(mdb_txn_renew(reader));
        CHECK(mdb_get(reader, table, &key, &data));
        OPAQUE(data.mv_data);
        mdb_txn_reset(reader);
    }
    return count;
}
