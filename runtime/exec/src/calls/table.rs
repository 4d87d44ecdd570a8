//! Every function of the driver that is replaced.
//!
//! Arguments that are only passed on are words, whatever their real types.

#![allow(clippy::too_many_arguments, reason = "these are CUDA's signatures")]

use std::ffi::{c_char, c_void};

use super::copy::Order::{Queues, Waits};
use super::copy::{Flat, Solid};
use super::kernel::Kernel;
use super::queue::Configuration;
use super::virtual_memory::{Rights, Wanted};
use super::{
    Call, Place, Properties, Status, allocate, copy, hints, lookup, pointers, queue, virtual_memory,
};
use crate::gate;
use crate::hook::hooks;

type Word = usize;
type Words = *const usize;

hooks! { call;
    11030 [cuGetProcAddress](name: *const c_char, found: *mut *mut c_void, version: u32, flags: u64)
        => lookup::by_version(HOOKS, call, name, found, version, flags);
    12000 [cuGetProcAddress_v2](
        name: *const c_char, found: *mut *mut c_void, version: u32, flags: u64, why: Word
    ) => lookup::by_version(HOOKS, call, name, found, version, flags);

    // Contexts.
    4000 [cuCtxDestroy_v2](context: Word) => queue::destroy_context(call, context);
    7000 [cuDevicePrimaryCtxReset](device: i32) => allocate::reset(call, device);
    11000 [cuDevicePrimaryCtxReset_v2](device: i32) => allocate::reset(call, device);
    4000 [cuDeviceCanAccessPeer](answer: *mut i32, device: i32, peer: i32)
        => virtual_memory::can_access_peer(call, answer);
    4000 [cuCtxEnablePeerAccess](peer: Word, flags: u32)
        => virtual_memory::enable_peer_access(call);

    // Allocating.
    3020 [cuMemGetInfo_v2](free: *mut usize, total: *mut usize)
        => allocate::sizes(call, free, total);
    3020 [cuMemAlloc_v2](start: *mut usize, bytes: usize) => allocate::plain(call, start, bytes);
    3020 [cuMemAllocPitch_v2](
        start: *mut usize, pitch: *mut usize, width: usize, height: usize, element: u32
    ) => allocate::pitched(call, start, pitch, [width, height], element);
    0 [cuMemAllocManaged](start: *mut usize, bytes: usize, flags: u32)
        => allocate::managed(call, start, bytes, flags);
    3020 [cuMemFree_v2](start: usize) => allocate::free(call, start);
    11020 [cuMemAllocAsync, cuMemAllocAsync_ptsz](start: *mut usize, bytes: usize, stream: Word)
        => allocate::in_order(call, start, bytes, None, stream);
    11020 [cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz](
        start: *mut usize, bytes: usize, pool: Word, stream: Word
    ) => allocate::in_order(call, start, bytes, Some(pool), stream);
    11020 [cuMemFreeAsync, cuMemFreeAsync_ptsz](start: usize, stream: Word)
        => allocate::free_in_order(call, start, stream);
    11020 [cuMemPoolCreate](pool: *mut Word, wanted: *const Properties)
        => allocate::create_pool(call, pool, wanted);
    11020 [cuMemPoolDestroy](pool: Word) => allocate::destroy_pool(call, pool);
    11020 [cuMemPoolTrimTo](pool: Word, bytes: usize) => allocate::trim_pool(call);
    13000 [cuMemGetMemPool](pool: Word, place: Word, kind: u32)
        => allocate::pool_of_kind(call, kind);
    13000 [cuMemGetDefaultMemPool](pool: Word, place: Word, kind: u32)
        => allocate::pool_of_kind(call, kind);

    // Virtual memory, and sharing.
    10020 [cuMemCreate](handle: *mut u64, bytes: usize, wanted: *const Wanted, flags: u64)
        => virtual_memory::create(call, handle, bytes, wanted);
    10020 [cuMemRelease](handle: u64) => virtual_memory::release(call, handle);
    10020 [cuMemMap](start: usize, bytes: usize, offset: usize, handle: u64, flags: u64)
        => virtual_memory::map(call, start, bytes, offset, handle);
    10020 [cuMemUnmap](start: usize, bytes: usize) => virtual_memory::unmap(call, start, bytes);
    10020 [cuMemSetAccess](start: usize, bytes: usize, rights: *const Rights, count: usize)
        => virtual_memory::set_access(call, start, bytes, rights, count);
    11000 [cuMemRetainAllocationHandle](handle: *mut u64, at: usize)
        => virtual_memory::retain(call, handle, at);
    10020 [cuMemGetAllocationPropertiesFromHandle](wanted: *mut Wanted, handle: u64)
        => virtual_memory::properties(call, wanted, handle);
    10020 [cuMemExportToShareableHandle](shared: Word, handle: u64, kind: u32, flags: u64)
        => virtual_memory::share_handle(call, handle);
    12010 [cuMulticastBindMem](
        group: u64, at: usize, handle: u64, offset: usize, bytes: usize, flags: u64
    ) => virtual_memory::share_handle(call, handle);
    13010 [cuMulticastBindMem_v2](
        group: u64, device: i32, at: usize, handle: u64, offset: usize, bytes: usize, flags: u64
    ) => virtual_memory::share_handle(call, handle);
    12010 [cuMulticastBindAddr](group: u64, at: usize, start: usize, bytes: usize, flags: u64)
        => virtual_memory::share(call, start);
    13010 [cuMulticastBindAddr_v2](
        group: u64, device: i32, at: usize, start: usize, bytes: usize, flags: u64
    ) => virtual_memory::share(call, start);
    4010 [cuIpcGetMemHandle](shared: Word, start: usize) => virtual_memory::share(call, start);
    11020 [cuMemPoolExportPointer](shared: Word, start: usize)
        => virtual_memory::share(call, start);
    11070 [cuMemGetHandleForAddressRange](
        shared: Word, start: usize, bytes: usize, kind: u32, flags: u64
    ) => virtual_memory::share(call, start);
    6000 [cuPointerSetAttribute](value: Word, attribute: u32, at: usize)
        => virtual_memory::share(call, at);

    // Pointers.
    4000 [cuPointerGetAttribute](place: *mut c_void, attribute: u32, at: usize)
        => pointers::attribute(call, place, attribute, at);
    7000 [cuPointerGetAttributes](
        count: u32, attributes: *const u32, places: *const *mut c_void, at: usize
    ) => pointers::attributes(call, count, attributes, places, at);
    3020 [cuMemGetAddressRange_v2](start: *mut usize, bytes: *mut usize, at: usize)
        => pointers::range(call, start, bytes, at);

    // Hints.
    8000 [cuMemPrefetchAsync, cuMemPrefetchAsync_ptsz](
        start: usize, bytes: usize, to: i32, stream: Word
    ) => hints::prefetch(call, start, bytes, Place::numbered(to));
    12020 [cuMemPrefetchAsync_v2, cuMemPrefetchAsync_v2_ptsz](
        start: usize, bytes: usize, to: Place, flags: u32, stream: Word
    ) => hints::prefetch(call, start, bytes, to);
    13000 [cuMemPrefetchBatchAsync, cuMemPrefetchBatchAsync_ptsz](
        starts: Words, sizes: Words, count: usize, to: *const Place, firsts: Words, places: usize,
        flags: u64, stream: Word
    ) => hints::prefetch_batch(call, (starts, sizes, count), (to, firsts, places));
    13000 [cuMemDiscardAndPrefetchBatchAsync, cuMemDiscardAndPrefetchBatchAsync_ptsz](
        starts: Words, sizes: Words, count: usize, to: *const Place, firsts: Words, places: usize,
        flags: u64, stream: Word
    ) => hints::prefetch_batch(call, (starts, sizes, count), (to, firsts, places));
    13000 [cuMemDiscardBatchAsync, cuMemDiscardBatchAsync_ptsz](
        starts: Words, sizes: Words, count: usize, flags: u64, stream: Word
    ) => { _ = call; hints::discard_batch(starts, sizes, count) };
    8000 [cuMemAdvise](start: usize, bytes: usize, advice: u32, device: i32)
        => hints::advise(call, start, bytes, advice, Place::numbered(device));
    12020 [cuMemAdvise_v2](start: usize, bytes: usize, advice: u32, place: Place)
        => hints::advise(call, start, bytes, advice, place);
    6000 [cuStreamAttachMemAsync, cuStreamAttachMemAsync_ptsz](
        stream: Word, start: usize, bytes: usize, flags: u32
    ) => hints::attach(call, start, bytes, flags);
    8000 [cuMemRangeGetAttribute](
        place: *mut c_void, room: usize, attribute: u32, start: usize, bytes: usize
    ) => hints::attribute(call, (place, room), attribute, start, bytes);
    8000 [cuMemRangeGetAttributes](
        places: *const *mut c_void, rooms: Words, wanted: *const u32, count: usize, start: usize,
        bytes: usize
    ) => hints::attributes(call, (places, rooms, wanted, count), start, bytes);

    // Launches and graphs.
    4000 [cuLaunchKernel, cuLaunchKernel_ptsz](
        function: Word, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Word, params: *const *const u8, extra: Words
    )
        => queue::launch(call, Kernel { function, shape: [gx, gy, gz, bx, by, bz], params, extra },
            stream);
    9000 [cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz](
        function: Word, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Word, params: *const *const u8
    )
        => queue::launch(call, Kernel { function, shape: [gx, gy, gz, bx, by, bz], params, extra:
            std::ptr::null() }, stream);
    11060 [cuLaunchKernelEx, cuLaunchKernelEx_ptsz](
        how: *const Configuration, function: Word, params: *const *const u8, extra: Words
    ) => queue::launch_configured(call, how, function, params, extra);
    9000 [cuLaunchCooperativeKernelMultiDevice](launches: Word, count: u32, flags: u32)
        => Err(call.refuse("launch on each GPU by itself"));
    2000 [cuLaunch](function: Word) => queue::lent(call, 0);
    2000 [cuLaunchGrid](function: Word, width: i32, height: i32) => queue::lent(call, 0);
    2000 [cuLaunchGridAsync](function: Word, width: i32, height: i32, stream: Word)
        => queue::lent(call, stream);
    10000 [cuGraphLaunch, cuGraphLaunch_ptsz](graph: Word, stream: Word)
        => queue::lent(call, stream);
    10000 [cuLaunchHostFunc, cuLaunchHostFunc_ptsz](stream: Word, function: Word, data: Word)
        => queue::host_function(call, stream);
    13010 [cuLaunchHostFunc_v2, cuLaunchHostFunc_v2_ptsz](
        stream: Word, function: Word, data: Word, mode: u32
    ) => queue::host_function(call, stream);
    5000 [cuStreamAddCallback, cuStreamAddCallback_ptsz](
        stream: Word, function: Word, data: Word, flags: u32
    ) => queue::host_function(call, stream);
    10000 [cuStreamBeginCapture, cuStreamBeginCapture_ptsz](stream: Word)
        => gate::begin_capture(|| call.forward());
    10010 [cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz](stream: Word, mode: u32)
        => gate::begin_capture(|| call.forward());
    12030 [cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz](
        stream: Word, graph: Word, nodes: Word, edges: Word, count: usize, mode: u32
    ) => gate::begin_capture(|| call.forward());
    13010 [cuStreamBeginCaptureToCig, cuStreamBeginCaptureToCig_ptsz](stream: Word, how: Word)
        => Err(call.refuse("its work would run outside CUDA"));
    10000 [cuStreamEndCapture, cuStreamEndCapture_ptsz](stream: Word, graph: Word)
        => queue::end_capture(call, stream);

    // Work on single words, and decompression.
    8000 [cuStreamWaitValue32, cuStreamWaitValue32_ptsz](
        stream: Word, at: usize, value: u32, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    9000 [cuStreamWaitValue64, cuStreamWaitValue64_ptsz](
        stream: Word, at: usize, value: u64, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    8000 [cuStreamWriteValue32, cuStreamWriteValue32_ptsz](
        stream: Word, at: usize, value: u32, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    9000 [cuStreamWriteValue64, cuStreamWriteValue64_ptsz](
        stream: Word, at: usize, value: u64, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    11070 [cuStreamWaitValue32_v2, cuStreamWaitValue32_v2_ptsz](
        stream: Word, at: usize, value: u32, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    11070 [cuStreamWaitValue64_v2, cuStreamWaitValue64_v2_ptsz](
        stream: Word, at: usize, value: u64, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    11070 [cuStreamWriteValue32_v2, cuStreamWriteValue32_v2_ptsz](
        stream: Word, at: usize, value: u32, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    11070 [cuStreamWriteValue64_v2, cuStreamWriteValue64_v2_ptsz](
        stream: Word, at: usize, value: u64, flags: u32
    ) => copy::by_driver(call, at, Queues(stream));
    8000 [cuStreamBatchMemOp, cuStreamBatchMemOp_ptsz](
        stream: Word, count: u32, list: Word, flags: u32
    ) => queue::gated(call);
    11070 [cuStreamBatchMemOp_v2, cuStreamBatchMemOp_v2_ptsz](
        stream: Word, count: u32, list: Word, flags: u32
    ) => queue::gated(call);
    12060 [cuMemBatchDecompressAsync, cuMemBatchDecompressAsync_ptsz](
        list: Word, count: usize, flags: u32, failed: Word, stream: Word
    ) => queue::gated(call);

    // Copies.
    4000 [cuMemcpy, cuMemcpy_ptds](to: usize, from: usize, bytes: usize)
        => copy::linear(call, to, from, bytes, Waits);
    3020 [cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds](to: usize, from: usize, bytes: usize)
        => copy::linear(call, to, from, bytes, Waits);
    3020 [cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds](to: usize, from: usize, bytes: usize)
        => copy::linear(call, to, from, bytes, Waits);
    3020 [cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds](to: usize, from: usize, bytes: usize)
        => copy::linear(call, to, from, bytes, Waits);
    4000 [cuMemcpyPeer, cuMemcpyPeer_ptds](
        to: usize, there: Word, from: usize, here: Word, bytes: usize
    ) => copy::linear(call, to, from, bytes, Waits);
    4000 [cuMemcpyAsync, cuMemcpyAsync_ptsz](to: usize, from: usize, bytes: usize, stream: Word)
        => copy::linear(call, to, from, bytes, Queues(stream));
    3020 [cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz](
        to: usize, from: usize, bytes: usize, stream: Word
    ) => copy::linear(call, to, from, bytes, Queues(stream));
    3020 [cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz](
        to: usize, from: usize, bytes: usize, stream: Word
    ) => copy::linear(call, to, from, bytes, Queues(stream));
    3000 [cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2_ptsz](
        to: usize, from: usize, bytes: usize, stream: Word
    ) => copy::linear(call, to, from, bytes, Queues(stream));
    4000 [cuMemcpyPeerAsync, cuMemcpyPeerAsync_ptsz](
        to: usize, there: Word, from: usize, here: Word, bytes: usize, stream: Word
    ) => copy::linear(call, to, from, bytes, Queues(stream));
    13020 [cuMemcpyWithAttributesAsync, cuMemcpyWithAttributesAsync_ptsz](
        to: usize, from: usize, bytes: usize, how: Word, stream: Word
    ) => copy::linear(call, to, from, bytes, Queues(stream));
    12080 [cuMemcpyBatchAsync, cuMemcpyBatchAsync_ptsz](
        to: Words, from: Words, sizes: Words, count: usize, how: Word, firsts: Word, ways: usize,
        failed: Word, stream: Word
    ) => copy::batch(call, (to, from, sizes, count), stream);
    13000 [cuMemcpyBatchAsync_v2, cuMemcpyBatchAsync_v2_ptsz](
        to: Words, from: Words, sizes: Words, count: usize, how: Word, firsts: Word, ways: usize,
        stream: Word
    ) => copy::batch(call, (to, from, sizes, count), stream);
    3020 [cuMemcpy2D_v2, cuMemcpy2D_v2_ptds](what: *const Flat) => copy::shaped(call, what, Waits);
    3020 [cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned_v2_ptds](what: *const Flat)
        => copy::shaped(call, what, Waits);
    3020 [cuMemcpy3D_v2, cuMemcpy3D_v2_ptds](what: *const Solid) => copy::shaped(call, what, Waits);
    4000 [cuMemcpy3DPeer, cuMemcpy3DPeer_ptds](what: *const Solid)
        => copy::shaped(call, what, Waits);
    3020 [cuMemcpy2DAsync_v2, cuMemcpy2DAsync_v2_ptsz](what: *const Flat, stream: Word)
        => copy::shaped(call, what, Queues(stream));
    3020 [cuMemcpy3DAsync_v2, cuMemcpy3DAsync_v2_ptsz](what: *const Solid, stream: Word)
        => copy::shaped(call, what, Queues(stream));
    4000 [cuMemcpy3DPeerAsync, cuMemcpy3DPeerAsync_ptsz](what: *const Solid, stream: Word)
        => copy::shaped(call, what, Queues(stream));
    12080 [cuMemcpy3DBatchAsync, cuMemcpy3DBatchAsync_ptsz](
        count: usize, list: Word, failed: Word, flags: u64, stream: Word
    ) => queue::resident(call, stream);
    13000 [cuMemcpy3DBatchAsync_v2, cuMemcpy3DBatchAsync_v2_ptsz](
        count: usize, list: Word, flags: u64, stream: Word
    ) => queue::resident(call, stream);
    13020 [cuMemcpy3DWithAttributesAsync, cuMemcpy3DWithAttributesAsync_ptsz](
        what: Word, flags: u64, stream: Word
    ) => queue::resident(call, stream);
    3020 [cuMemcpyDtoA_v2, cuMemcpyDtoA_v2_ptds](array: Word, at: usize, from: usize, bytes: usize)
        => copy::by_driver(call, from, Waits);
    3020 [cuMemcpyHtoA_v2, cuMemcpyHtoA_v2_ptds](array: Word, at: usize, from: usize, bytes: usize)
        => copy::by_driver(call, from, Waits);
    3020 [cuMemcpyAtoD_v2, cuMemcpyAtoD_v2_ptds](to: usize, array: Word, at: usize, bytes: usize)
        => copy::by_driver(call, to, Waits);
    3020 [cuMemcpyAtoH_v2, cuMemcpyAtoH_v2_ptds](to: usize, array: Word, at: usize, bytes: usize)
        => copy::by_driver(call, to, Waits);
    3020 [cuMemcpyAtoA_v2, cuMemcpyAtoA_v2_ptds](
        to: Word, at: usize, from: Word, offset: usize, bytes: usize
    ) => call.forward();
    3020 [cuMemcpyHtoAAsync_v2, cuMemcpyHtoAAsync_v2_ptsz](
        array: Word, at: usize, from: usize, bytes: usize, stream: Word
    ) => copy::by_driver(call, from, Queues(stream));
    3020 [cuMemcpyAtoHAsync_v2, cuMemcpyAtoHAsync_v2_ptsz](
        to: usize, array: Word, at: usize, bytes: usize, stream: Word
    ) => copy::by_driver(call, to, Queues(stream));

    // Fills.
    3020 [cuMemsetD8_v2, cuMemsetD8_v2_ptds](to: usize, value: u8, count: usize)
        => copy::fill(call, (to, 0), &[value], [count, 1], Waits);
    3020 [cuMemsetD16_v2, cuMemsetD16_v2_ptds](to: usize, value: u16, count: usize)
        => copy::fill(call, (to, 0), &value.to_ne_bytes(), [count, 1], Waits);
    3020 [cuMemsetD32_v2, cuMemsetD32_v2_ptds](to: usize, value: u32, count: usize)
        => copy::fill(call, (to, 0), &value.to_ne_bytes(), [count, 1], Waits);
    3020 [cuMemsetD8Async, cuMemsetD8Async_ptsz](to: usize, value: u8, count: usize, stream: Word)
        => copy::fill(call, (to, 0), &[value], [count, 1], Queues(stream));
    3020 [cuMemsetD16Async, cuMemsetD16Async_ptsz](
        to: usize, value: u16, count: usize, stream: Word
    ) => copy::fill(call, (to, 0), &value.to_ne_bytes(), [count, 1], Queues(stream));
    3020 [cuMemsetD32Async, cuMemsetD32Async_ptsz](
        to: usize, value: u32, count: usize, stream: Word
    ) => copy::fill(call, (to, 0), &value.to_ne_bytes(), [count, 1], Queues(stream));
    3020 [cuMemsetD2D8_v2, cuMemsetD2D8_v2_ptds](
        to: usize, pitch: usize, value: u8, width: usize, height: usize
    ) => copy::fill(call, (to, pitch), &[value], [width, height], Waits);
    3020 [cuMemsetD2D16_v2, cuMemsetD2D16_v2_ptds](
        to: usize, pitch: usize, value: u16, width: usize, height: usize
    ) => copy::fill(call, (to, pitch), &value.to_ne_bytes(), [width, height], Waits);
    3020 [cuMemsetD2D32_v2, cuMemsetD2D32_v2_ptds](
        to: usize, pitch: usize, value: u32, width: usize, height: usize
    ) => copy::fill(call, (to, pitch), &value.to_ne_bytes(), [width, height], Waits);
    3020 [cuMemsetD2D8Async, cuMemsetD2D8Async_ptsz](
        to: usize, pitch: usize, value: u8, width: usize, height: usize, stream: Word
    ) => copy::fill(call, (to, pitch), &[value], [width, height], Queues(stream));
    3020 [cuMemsetD2D16Async, cuMemsetD2D16Async_ptsz](
        to: usize, pitch: usize, value: u16, width: usize, height: usize, stream: Word
    ) => copy::fill(call, (to, pitch), &value.to_ne_bytes(), [width, height], Queues(stream));
    3020 [cuMemsetD2D32Async, cuMemsetD2D32Async_ptsz](
        to: usize, pitch: usize, value: u32, width: usize, height: usize, stream: Word
    ) => copy::fill(call, (to, pitch), &value.to_ne_bytes(), [width, height], Queues(stream));
}
