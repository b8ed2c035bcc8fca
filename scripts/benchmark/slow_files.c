// With LD_PRELOAD, every call of libc on a file below $SLOW_FOLDER first sleeps for $SLOW_MICROSECONDS, as if it went
// to a file server. Calls that an NFS client answers by itself on an open file (fstat, fcntl, close) are not delayed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *folder;
static int microseconds;

__attribute__((constructor)) static void configure(void) {
    folder = getenv("SLOW_FOLDER");
    microseconds = atoi(getenv("SLOW_MICROSECONDS"));
}

static void delay(int descriptor, const char *path) {
    char link[40], target[4096] = "";
    if (!path || path[0] != '/') {
        if (descriptor < 0) return;
        snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        syscall(SYS_readlinkat, 0, link, target, sizeof target - 1);
        path = target;
    }
    if (folder && !strncmp(path, folder, strlen(folder))) usleep(microseconds);
}

// All of these take at most six integers or pointers, which x86-64 and arm64 pass in registers.
#define WRAP(name, descriptor, path)                                                     \
    long slow_##name(long, long, long, long, long, long) __asm__(#name);                 \
    long slow_##name(long a, long b, long c, long d, long e, long f) {                   \
        static long (*real)(long, long, long, long, long, long);                         \
        if (!real) real = dlsym(RTLD_NEXT, #name);                                       \
        delay(descriptor, (const char *)path);                                           \
        return real(a, b, c, d, e, f);                                                   \
    }
#define PATH(name) WRAP(name, -1, a)
#define OLD_STAT(name) WRAP(name, -1, b)
#define AT(name) WRAP(name, a, b)
#define OPEN_FILE(name) WRAP(name, a, 0)

PATH(open) PATH(open64) PATH(fopen) PATH(fopen64) PATH(opendir) PATH(access) PATH(readlink) PATH(chmod) PATH(chown)
PATH(stat) PATH(stat64) PATH(lstat) PATH(lstat64) PATH(statvfs) PATH(statvfs64)
PATH(mkdir) PATH(rmdir) PATH(rename) PATH(link) PATH(unlink) PATH(remove)
OLD_STAT(__xstat) OLD_STAT(__xstat64) OLD_STAT(__lxstat) OLD_STAT(__lxstat64) WRAP(__fxstatat, b, c)
AT(openat) AT(openat64) AT(__openat_2) AT(fstatat) AT(fstatat64) AT(statx) AT(faccessat) AT(utimensat)
AT(mkdirat) AT(renameat) AT(linkat) AT(unlinkat)
OPEN_FILE(read) OPEN_FILE(readv) OPEN_FILE(pread) OPEN_FILE(pread64) OPEN_FILE(preadv64) OPEN_FILE(preadv64v2)
OPEN_FILE(write) OPEN_FILE(writev) OPEN_FILE(pwrite) OPEN_FILE(pwrite64) OPEN_FILE(sendfile64)
OPEN_FILE(fsync) OPEN_FILE(fdatasync) OPEN_FILE(ftruncate) OPEN_FILE(ftruncate64) OPEN_FILE(flock)
OPEN_FILE(fdopendir) OPEN_FILE(fchmod) OPEN_FILE(fchown)
