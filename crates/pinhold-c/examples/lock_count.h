/* Counts a process's calls that take a POSIX lock, by standing in front of the C library's. A lock
 * is shared once a second thread has taken it. Locks that are made of bare atomics are not seen. */
#ifndef LOCK_COUNT_H
#define LOCK_COUNT_H

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>

/* Counting writes shared memory, so keep it off while anything is timed. */
static int is_counting_locks;
static uint64_t private_locks, shared_locks;

static void count_lock(uintptr_t lock) {
    enum { SLOTS = 4096 };
    static struct {
        uintptr_t lock, only_taker;
    } table[SLOTS];
    if (!__atomic_load_n(&is_counting_locks, __ATOMIC_RELAXED)) return;
    uintptr_t self = (uintptr_t)pthread_self(), at = lock / 4 % SLOTS, found;
    while ((found = __sync_val_compare_and_swap(&table[at].lock, 0, lock)) && found != lock)
        at = (at + 1) % SLOTS;
    found = __sync_val_compare_and_swap(&table[at].only_taker, 0, self);
    int is_shared = found && found != self;
    if (is_shared) __atomic_store_n(&table[at].only_taker, UINTPTR_MAX, __ATOMIC_RELAXED);
    __atomic_add_fetch(is_shared ? &shared_locks : &private_locks, 1, __ATOMIC_RELAXED);
}

#define COUNTED(function, Lock)                                                             \
    int function(Lock *lock) {                                                              \
        static void *real;                                                                  \
        void *next = __atomic_load_n(&real, __ATOMIC_RELAXED);                              \
        if (!next) __atomic_store_n(&real, next = dlsym(RTLD_NEXT, #function), __ATOMIC_RELAXED); \
        count_lock((uintptr_t)lock);                                                        \
        return ((int (*)(Lock *))next)(lock);                                               \
    }

COUNTED(pthread_mutex_lock, pthread_mutex_t)
COUNTED(pthread_spin_lock, pthread_spinlock_t)
COUNTED(pthread_rwlock_rdlock, pthread_rwlock_t)
COUNTED(pthread_rwlock_wrlock, pthread_rwlock_t)

#endif
