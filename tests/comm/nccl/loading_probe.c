// Does what its arguments say, in order, and prints each outcome. test_nccl_loading.py compiles and runs it.
//
//   group FOLDER   starts an NCCL group on a device that does not exist, which gets as far as choosing an NCCL
//   borrow -       starts one from a communicator
//   local FILE     loads that library with RTLD_LOCAL
//   maps -         prints the process's mappings
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include <gradsync/gradsync.h>

int main(int argc, char** argv) {
  for (int i = 1; i + 1 < argc; i += 2) {
    gradsync_group* group = NULL;
    if (strcmp(argv[i], "local") == 0) {
      if (dlopen(argv[i + 1], RTLD_NOW | RTLD_LOCAL) == NULL) return 1;
    } else if (strcmp(argv[i], "maps") == 0) {
      FILE* maps = fopen("/proc/self/maps", "r");
      for (int byte = 0; (byte = fgetc(maps)) != EOF;) putchar(byte);
      fclose(maps);
    } else {
      const gradsync_status status = strcmp(argv[i], "group") == 0
                                         ? gradsync_nccl_group_from_directory(argv[i + 1], 0, 1, 9999, NULL, &group)
                                         : gradsync_nccl_group_from_comm((struct ncclComm*)argv, 0, NULL, &group);
      if (status != GRADSYNC_USAGE_ERROR) return 1;
      puts(gradsync_error_message());
    }
  }
  return 0;
}
