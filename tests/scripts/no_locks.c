/* With LD_PRELOAD, no file below a folder named "nolock" can be locked, as on a Lustre mount without flock. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int call_unless_locking(long number, int descriptor, int command, long argument, int is_lock) {
  char entry[32], path[4096] = "";
  snprintf(entry, sizeof entry, "/proc/self/fd/%d", descriptor);
  if (is_lock && readlink(entry, path, sizeof path - 1) > 0 && strstr(path, "/nolock/")) {
    errno = ENOSYS;
    return -1;
  }
  return syscall(number, descriptor, command, argument);
}

int refusing_flock(int descriptor, int operation) __asm__("flock");
int refusing_flock(int descriptor, int operation) {
  return call_unless_locking(SYS_flock, descriptor, operation, 0, 1);
}

int refusing_fcntl(int descriptor, int command, long argument) __asm__("fcntl64");
int refusing_fcntl(int descriptor, int command, long argument) {
  return call_unless_locking(SYS_fcntl, descriptor, command, argument, command == F_SETLK || command == F_SETLKW);
}
