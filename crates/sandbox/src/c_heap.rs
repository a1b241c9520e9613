//! The C library's heap, which SQLite and ONNX Runtime use.

/// Makes each large block a mapping of its own, which returns to the system when it is freed.
///
/// By default glibc raises that threshold up to 32 MiB, and then keeps twice as much for each
/// thread that has read a large row.
pub fn limit_c_heap_retention() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[expect(unsafe_code, reason = "no safe wrapper exists")]
    // SAFETY: `mallopt` takes no pointer, and only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}
