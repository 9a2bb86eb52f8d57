"""Infrastructure that every package needs: errors, atomic files, downloads, threads, progress and the JIT."""
