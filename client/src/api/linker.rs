//! The driver's linker.

use outboard_calls::{
    In, sys,
    table::{cuLinkAddData_v2, cuLinkAddFile_v2, cuLinkComplete, cuLinkCreate_v2, cuLinkDestroy},
    types::{Enum, Handle},
};

use crate::{
    call::{call_context::CallContext, remote},
    error::CudaResult,
    loader::{image, jit},
};

/// Downloads the logs and outputs among the options with which `linker` was created.
unsafe fn download_linker_outputs(cx: &CallContext, linker: Handle) -> CudaResult {
    cx.worker.modules.get_linker_options(linker).map_or(Ok(()), |options| jit::download_outputs(cx, &options))
}

pub unsafe fn create(cx: &CallContext, call: cuLinkCreate_v2) -> CudaResult {
    let jit_options = jit::upload_options(cx, call.count, call.options, call.values)?;
    let (options, values) = jit_options.addresses();
    cx.call(cuLinkCreate_v2 { options, values, ..call })?;
    cx.worker.modules.insert_linker(call.state.read()?, jit_options);
    Ok(())
}

pub unsafe fn add_data(cx: &CallContext, call: cuLinkAddData_v2) -> CudaResult {
    let data = remote::upload_bytes(cx, In(call.data as *mut u8).slice(call.size)?)?;
    let jit_options = jit::upload_options(cx, call.count, call.options, call.values)?;
    let (options, values) = jit_options.addresses();
    let result =
        jit::call_with_options(cx, &jit_options, cuLinkAddData_v2 { data: data.address, options, values, ..call });
    download_linker_outputs(cx, call.state).and(result)
}

pub unsafe fn add_file(cx: &CallContext, call: cuLinkAddFile_v2) -> CudaResult {
    let cuLinkAddFile_v2 { state, kind, path, count, options, values } = call;
    let bytes = image::read_image_file(path)?;
    // The appended NUL is part of the input only for PTX.
    let size = bytes.len() - usize::from(kind != sys::CUjitInputType::CU_JIT_INPUT_PTX as Enum);
    add_data(
        cx,
        cuLinkAddData_v2 { state, kind, data: bytes.as_ptr() as usize, size, name: path, count, options, values },
    )
}

pub unsafe fn complete(cx: &CallContext, call: cuLinkComplete) -> CudaResult {
    let (mut address, mut size) = (0, 0);
    let result = cx.call(cuLinkComplete { image: (&mut address).into(), size: (&mut size).into(), ..call });
    download_linker_outputs(cx, call.state).and(result)?;
    let output = remote::read_array(cx, address, size)?;
    call.size.write_if_non_null(size);
    call.image.write_if_non_null(output.as_ptr() as usize);
    cx.worker.modules.set_linker_output(call.state, output)
}

pub unsafe fn destroy(cx: &CallContext, call: cuLinkDestroy) -> CudaResult {
    let _options = cx.worker.modules.remove_linker(call.state);
    cx.call(call)
}
