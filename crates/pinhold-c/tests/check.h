/* A small test harness. Each case runs in a forked child, so it starts with a library that has done
 * nothing yet. */
#ifndef CHECK_H
#define CHECK_H

#include <pinhold.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline void check(int holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: not true: %s\nerror: %s\n", file, line, what, pinhold_last_error());
    _exit(1);
}

#define CHECK(condition) check(!!(condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == PINHOLD_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(pinhold_last_error(), words))

/* Polls for up to 30 seconds until another thread has made the condition true. */
#define EVENTUALLY(condition)                                                  \
    do {                                                                       \
        for (int turn = 0; turn < 30000 && !(condition); turn++) usleep(1000); \
        CHECK(condition);                                                      \
    } while (0)

static inline int succeeded(pid_t child) {
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
}

struct test_case {
    const char *name;
    void (*run)(void);
};

#define CASE(function) {#function, function}

/* Runs each case, and prints the results in the format of Rust's harness, which xtask reads. */
static inline int run_cases(const struct test_case *cases, size_t count) {
    size_t failed = 0;
    for (size_t i = 0; i < count; i++) {
        fflush(stdout);
        pid_t child = fork();
        if (child == 0) {
            alarm(300);
            cases[i].run();
            exit(0);
        }
        if (succeeded(child)) continue;
        printf("test %s ... FAILED\n", cases[i].name);
        failed++;
    }
    printf("test result: %s. %zu passed; %zu failed\n", failed ? "FAILED" : "ok", count - failed,
           failed);
    return failed != 0;
}

#endif
