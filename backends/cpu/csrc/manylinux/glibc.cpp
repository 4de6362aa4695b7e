// libstdc++ reads this flag, which glibc has only from 2.32 on. Zero is always safe: there may be other threads.
char __libc_single_threaded = 0;
