//! Libraries, which belong to no context, and modules, which belong to one. Each contains every test kernel.

use std::ffi::CStr;

use crate::abi::{Address, CStrPtr, Handle, Out};
use crate::error::*;
use crate::image::check_image;
use crate::kernels;
use crate::state::*;

fn find_by_name(handles: &[Handle], name: &CStr) -> Result<Handle> {
    kernels::list_kernels().position(|code| code.name.get() == name).map(|index| handles[index]).ok_or(NOT_FOUND)
}

fn write_handles(handles: &[Handle], out: Out<Handle>, capacity: u32) -> Status {
    out.set_slice(&handles[..handles.len().min(capacity as usize)])
}

fn write_count(handles: &[Handle], out: Out<u32>) -> Status {
    out.set(handles.len().try_into().or(Err(INVALID_VALUE))?)
}

impl Driver {
    fn get_library(&self, library: Handle) -> Result<&Library> {
        self.libraries.get(&library).ok_or(INVALID_HANDLE)
    }

    fn get_module(&self, module: Handle) -> Result<&Module> {
        self.modules.get(&module).ok_or(INVALID_HANDLE)
    }

    pub fn get_kernel(&self, kernel: Handle) -> Result<&Kernel> {
        self.kernels.get(&kernel).ok_or(INVALID_HANDLE)
    }

    pub fn get_function(&self, function: Handle) -> Result<&Function> {
        self.functions.get(&function).ok_or(INVALID_HANDLE)
    }

    fn create_module(&mut self, context: Handle, library: Option<Handle>) -> Handle {
        let module = self.create_handle();
        let mut functions = Vec::new();
        for (index, code) in kernels::list_kernels().enumerate() {
            let kernel = library.map(|library| self.libraries[&library].kernels[index]);
            let handle = self.create_handle();
            self.functions.insert(handle, Function { code, module, kernel, attributes: AttributeOverrides::new() });
            functions.push(handle);
        }
        self.modules.insert(module, Module { context, library, functions });
        module
    }

    /// Returns the library's module in `context`, and loads it on first use.
    fn load_library_module(&mut self, library: Handle, context: Handle) -> Handle {
        let loaded =
            self.modules.iter().find(|(_, module)| (module.library, module.context) == (Some(library), context));
        loaded.map(|(&handle, _)| handle).unwrap_or_else(|| self.create_module(context, Some(library)))
    }

    pub fn load_kernel_function(&mut self, kernel: Handle, context: Handle) -> Result<Handle> {
        let &Kernel { code, library, .. } = self.get_kernel(kernel)?;
        let module = self.load_library_module(library, context);
        find_by_name(&self.get_module(module)?.functions, code.name.get())
    }

    pub fn unload_modules(&mut self, should_unload: impl Fn(&Module) -> bool) {
        self.modules.retain(|_, module| !should_unload(module));
        self.functions.retain(|_, function| self.modules.contains_key(&function.module));
    }

    fn write_global(&mut self, context: Handle, name: &CStrPtr, address: Out<Address>, bytes: Out<usize>) -> Status {
        let name = name.get()?;
        let (index, global) =
            kernels::list_globals().enumerate().find(|(_, global)| global.name.get() == name).ok_or(NOT_FOUND)?;
        address.set_if_non_null(self.get_context(context)?.globals[index]);
        bytes.set_if_non_null(global.bytes);
        Ok(())
    }
}

fn load_module(module: Out<Handle>, image: Address) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    require(!module.is_null(), INVALID_VALUE).and(check_image(image))?;
    module.set(driver.create_module(context, None))
}

/// Options only tune the compiler and the loader, so they are ignored.
#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryLoadData(
    out: Out<Handle>,
    image: Address,
    _jit_options: Address,
    _jit_values: Address,
    _jit_count: u32,
    _options: Address,
    _values: Address,
    _count: u32,
) -> Status {
    let mut driver = lock_driver()?;
    check_image(image)?;
    let library = driver.create_handle();
    out.set(library)?;
    let mut kernels = Vec::new();
    for code in kernels::list_kernels() {
        let handle = driver.create_handle();
        driver.kernels.insert(handle, Kernel { code, library, attributes: AttributeOverrides::new() });
        kernels.push(handle);
    }
    driver.libraries.insert(library, Library { kernels });
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryUnload(library: Handle) -> Status {
    let mut driver = lock_driver()?;
    driver.libraries.remove(&library).ok_or(INVALID_HANDLE)?;
    driver.kernels.retain(|_, kernel| kernel.library != library);
    driver.unload_modules(|module| module.library == Some(library));
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryGetKernel(kernel: Out<Handle>, library: Handle, name: CStrPtr) -> Status {
    kernel.set(find_by_name(&lock_driver()?.get_library(library)?.kernels, name.get()?)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryGetKernelCount(out: Out<u32>, library: Handle) -> Status {
    write_count(&lock_driver()?.get_library(library)?.kernels, out)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryEnumerateKernels(out: Out<Handle>, capacity: u32, library: Handle) -> Status {
    write_handles(&lock_driver()?.get_library(library)?.kernels, out, capacity)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryGetModule(module: Out<Handle>, library: Handle) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    driver.get_library(library)?;
    module.set(driver.load_library_module(library, context))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLibraryGetGlobal(
    address: Out<Address>,
    bytes: Out<usize>,
    library: Handle,
    name: CStrPtr,
) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    driver.get_library(library)?;
    driver.write_global(context, &name, address, bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleLoadData(module: Out<Handle>, image: Address) -> Status {
    load_module(module, image)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle>,
    image: Address,
    _count: u32,
    _options: Address,
    _values: Address,
) -> Status {
    load_module(module, image)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleLoadFatBinary(module: Out<Handle>, image: Address) -> Status {
    load_module(module, image)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleUnload(module: Handle) -> Status {
    let mut driver = lock_driver()?;
    require(driver.get_module(module)?.library.is_none(), NOT_PERMITTED)?;
    driver.modules.remove(&module);
    driver.functions.retain(|_, function| function.module != module);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleGetLoadingMode(mode: Out<u32>) -> Status {
    const LAZY: u32 = 2;
    check_device(0)?;
    mode.set(LAZY)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: CStrPtr) -> Status {
    function.set(find_by_name(&lock_driver()?.get_module(module)?.functions, name.get()?)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleGetFunctionCount(out: Out<u32>, module: Handle) -> Status {
    write_count(&lock_driver()?.get_module(module)?.functions, out)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleEnumerateFunctions(out: Out<Handle>, capacity: u32, module: Handle) -> Status {
    write_handles(&lock_driver()?.get_module(module)?.functions, out, capacity)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleGetGlobal_v2(
    address: Out<Address>,
    bytes: Out<usize>,
    module: Handle,
    name: CStrPtr,
) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_module(module)?.context;
    driver.write_global(context, &name, address, bytes)
}
