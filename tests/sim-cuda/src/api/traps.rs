//! Calls that `uvm exec` must serve by itself. They exist so that programs can find them.

macro_rules! traps {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            eprintln!("simulated CUDA driver: {} must never reach the driver", stringify!($name));
            std::process::abort();
        }
    )*};
}

traps! {
    cuMemAllocManaged cuMemAllocPitch_v2 cuMemAllocAsync cuMemFreeAsync cuMemGetAddressRange_v2
    cuMemPrefetchAsync_v2 cuMemPrefetchBatchAsync cuMemAdvise_v2 cuMemRangeGetAttribute
    cuStreamAttachMemAsync cuMemcpy2D_v2 cuMemsetD2D32_v2 cuIpcGetMemHandle
    cuMemExportToShareableHandle cuMemRetainAllocationHandle cuDevicePrimaryCtxReset_v2
}
