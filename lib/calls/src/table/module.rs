//! Loading and linking code. Images and compiler options are passed by their address in the arena.

use super::prelude::*;

crate::call::calls! { module_calls:
    300 blocking cuModuleLoad @2000 (module: Out<Handle>, path: CStrPtr) => module::load_file;
    301 blocking cuModuleLoadData @2000 | cuModuleLoadFatBinary @2000 (module: Out<Handle>, image: usize) [UNORDERED] => module::load_data;
    302 blocking cuModuleLoadDataEx @2010 (module: Out<Handle>, image: usize, count: u32, options: usize, values: usize) [UNORDERED] => module::load_data_with_options;
    303 blocking cuModuleUnload @2000 (module: Handle) => module::unload;
    304 cached cuModuleGetLoadingMode @11070 (mode: Out<Enum>);
    305 blocking cuModuleGetFunction @2000 (function: Out<Function>, module: Handle, name: CStrPtr) [UNORDERED];
    306 blocking cuModuleGetFunctionCount @12040 (count: Out<u32>, module: Handle) [UNORDERED];
    307 blocking cuModuleEnumerateFunctions @12040 (functions: InOut<Function> = count, count: u32, module: Handle) [UNORDERED];
    308 blocking cuModuleGetGlobal_v2 @3020 (address: Out<Address>, size: Out<usize>, module: Handle, name: CStrPtr) [UNORDERED] => module::get_global;
    309 blocking cuModuleGetTexRef @2000 (texture: Out<Handle>, module: Handle, name: CStrPtr) [UNORDERED];
    310 blocking cuModuleGetSurfRef @3000 (surface: Out<Handle>, module: Handle, name: CStrPtr) [UNORDERED];
    311 blocking cuLibraryLoadData @12000 (library: Out<Handle>, image: usize, options: usize, values: usize, count: u32, library_options: In<Enum> = library_count, library_values: In<usize> = library_count, library_count: u32) [UNORDERED] => module::load_library_data;
    312 blocking cuLibraryLoadFromFile @12000 (library: Out<Handle>, path: CStrPtr, options: usize, values: usize, count: u32, library_options: In<Enum> = library_count, library_values: In<usize> = library_count, library_count: u32) => module::load_library_file;
    313 blocking cuLibraryUnload @12000 (library: Handle) => module::unload_library;
    314 blocking cuLibraryGetKernel @12000 (kernel: Out<Function>, library: Handle, name: CStrPtr) [UNORDERED] => module::get_kernel;
    315 blocking cuLibraryGetModule @12000 (module: Out<Handle>, library: Library) [UNORDERED];
    316 blocking cuLibraryGetKernelCount @12040 (count: Out<u32>, library: Handle) [UNORDERED];
    317 blocking cuLibraryEnumerateKernels @12040 (kernels: InOut<Function> = count, count: u32, library: Handle) [UNORDERED] => module::enumerate_kernels;
    318 blocking cuLibraryGetGlobal @12000 (address: Out<Address>, size: Out<usize>, library: Library, name: CStrPtr) [UNORDERED] => module::get_library_global;
    319 blocking cuLibraryGetManaged @12000 (address: Out<Address>, size: Out<usize>, library: Library, name: CStrPtr) [UNORDERED] => module::get_library_managed;
    320 blocking cuLibraryGetUnifiedFunction @12000 (address: Out<usize>, library: Library, name: CStrPtr) [UNORDERED];
    321 blocking cuLinkCreate_v2 @6050 | cuLinkCreate @5050 (count: u32, options: usize, values: usize, state: Out<Handle>) [UNORDERED] => linker::create;
    322 blocking cuLinkAddData_v2 @6050 | cuLinkAddData @5050 (state: Handle, kind: Enum, data: usize, size: usize, name: CStrPtr, count: u32, options: usize, values: usize) [UNORDERED] => linker::add_data;
    323 blocking cuLinkAddFile_v2 @6050 | cuLinkAddFile @5050 (state: Handle, kind: Enum, path: CStrPtr, count: u32, options: usize, values: usize) => linker::add_file;
    324 blocking cuLinkComplete @5050 (state: Handle, image: Out<usize>, size: Out<usize>) [UNORDERED] => linker::complete;
    325 blocking cuLinkDestroy @5050 (state: Handle) [UNORDERED] => linker::destroy;
}
