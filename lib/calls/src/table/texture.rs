//! Arrays, textures and surfaces.

use super::prelude::*;

crate::call::calls! { texture_calls:
    1000 blocking cuArrayCreate_v2 @3020 (array: Out<Handle>, shape: In<sys::CUDA_ARRAY_DESCRIPTOR>) [UNORDERED];
    1001 blocking cuArrayGetDescriptor_v2 @3020 (shape: Out<sys::CUDA_ARRAY_DESCRIPTOR>, array: Handle) [UNORDERED];
    1002 blocking cuArray3DCreate_v2 @3020 (array: Out<Handle>, shape: In<sys::CUDA_ARRAY3D_DESCRIPTOR>) [UNORDERED];
    1003 blocking cuArray3DGetDescriptor_v2 @3020 (shape: Out<sys::CUDA_ARRAY3D_DESCRIPTOR>, array: Handle) [UNORDERED];
    1004 blocking cuArrayDestroy @2000 (array: Handle);
    1005 blocking cuArrayGetPlane @11020 (plane: Out<Handle>, array: Handle, index: u32) [UNORDERED];
    1006 blocking cuArrayGetSparseProperties @11010 (properties: Out<sys::CUDA_ARRAY_SPARSE_PROPERTIES>, array: Handle) [UNORDERED];
    1007 blocking cuArrayGetMemoryRequirements @11060 (requirements: Out<sys::CUDA_ARRAY_MEMORY_REQUIREMENTS>, array: Handle, device: Device) [UNORDERED];
    1008 blocking cuMipmappedArrayCreate @5000 (array: Out<Handle>, shape: In<sys::CUDA_ARRAY3D_DESCRIPTOR>, levels: u32) [UNORDERED];
    1009 blocking cuMipmappedArrayGetLevel @5000 (level: Out<Handle>, array: Handle, index: u32) [UNORDERED];
    1010 blocking cuMipmappedArrayDestroy @5000 (array: Handle);
    1011 blocking cuMipmappedArrayGetSparseProperties @11010 (properties: Out<sys::CUDA_ARRAY_SPARSE_PROPERTIES>, array: Handle) [UNORDERED];
    1012 blocking cuMipmappedArrayGetMemoryRequirements @11060 (requirements: Out<sys::CUDA_ARRAY_MEMORY_REQUIREMENTS>, array: Handle, device: Device) [UNORDERED];
    1013 blocking cuTexObjectCreate @5000 (texture: Out<u64>, resource: In<sys::CUDA_RESOURCE_DESC>, sampling: In<sys::CUDA_TEXTURE_DESC>, view: In<sys::CUDA_RESOURCE_VIEW_DESC>) [UNORDERED];
    1014 blocking cuTexObjectDestroy @5000 (texture: u64);
    1015 blocking cuTexObjectGetResourceDesc @5000 (resource: Out<sys::CUDA_RESOURCE_DESC>, texture: u64) [UNORDERED];
    1016 blocking cuTexObjectGetTextureDesc @5000 (sampling: Out<sys::CUDA_TEXTURE_DESC>, texture: u64) [UNORDERED];
    1017 blocking cuTexObjectGetResourceViewDesc @5000 (view: Out<sys::CUDA_RESOURCE_VIEW_DESC>, texture: u64) [UNORDERED];
    1018 blocking cuSurfObjectCreate @5000 (surface: Out<u64>, resource: In<sys::CUDA_RESOURCE_DESC>) [UNORDERED];
    1019 blocking cuSurfObjectDestroy @5000 (surface: u64);
    1020 blocking cuSurfObjectGetResourceDesc @5000 (resource: Out<sys::CUDA_RESOURCE_DESC>, surface: u64) [UNORDERED];
    1021 blocking cuSurfRefSetArray @3000 (surface: Handle, array: Handle, flags: u32);
    1022 blocking cuSurfRefGetArray @3000 (array: Out<Handle>, surface: Handle);
    1030 blocking cuTexRefCreate @2000 (texture: Out<Handle>);
    1031 blocking cuTexRefDestroy @2000 (texture: Handle);
    1032 blocking cuTexRefSetArray @2000 (texture: Handle, array: Handle, flags: u32);
    1033 blocking cuTexRefSetMipmappedArray @5000 (texture: Handle, array: Handle, flags: u32);
    1034 blocking cuTexRefSetAddress_v2 @3020 (offset: Out<usize>, texture: Handle, address: Address, size: usize);
    1035 blocking cuTexRefSetAddress2D_v2 @3020 (texture: Handle, shape: In<sys::CUDA_ARRAY_DESCRIPTOR>, address: Address, pitch: usize);
    1036 blocking cuTexRefSetAddress2D_v3 @4010 (texture: Handle, shape: In<sys::CUDA_ARRAY_DESCRIPTOR>, address: Address, pitch: usize);
    1037 blocking cuTexRefSetFormat @2000 (texture: Handle, format: Enum, components: i32);
    1038 blocking cuTexRefSetAddressMode @2000 (texture: Handle, dimension: i32, mode: Enum);
    1039 blocking cuTexRefSetFilterMode @2000 (texture: Handle, mode: Enum);
    1040 blocking cuTexRefSetMipmapFilterMode @5000 (texture: Handle, mode: Enum);
    1041 blocking cuTexRefSetMipmapLevelBias @5000 (texture: Handle, bias: f32);
    1042 blocking cuTexRefSetMipmapLevelClamp @5000 (texture: Handle, min: f32, max: f32);
    1043 blocking cuTexRefSetMaxAnisotropy @5000 (texture: Handle, max: u32);
    1044 blocking cuTexRefSetBorderColor @8000 (texture: Handle, color: In<[f32; 4]>);
    1045 blocking cuTexRefSetFlags @2000 (texture: Handle, flags: u32);
    1046 blocking cuTexRefGetAddress_v2 @3020 (address: Out<Address>, texture: Handle);
    1047 blocking cuTexRefGetArray @2000 (array: Out<Handle>, texture: Handle);
    1048 blocking cuTexRefGetMipmappedArray @5000 (array: Out<Handle>, texture: Handle);
    1049 blocking cuTexRefGetAddressMode @2000 (mode: Out<Enum>, texture: Handle, dimension: i32);
    1050 blocking cuTexRefGetFilterMode @2000 (mode: Out<Enum>, texture: Handle);
    1051 blocking cuTexRefGetFormat @2000 (format: Out<Enum>, channels: Out<i32>, texture: Handle);
    1052 blocking cuTexRefGetMipmapFilterMode @5000 (mode: Out<Enum>, texture: Handle);
    1053 blocking cuTexRefGetMipmapLevelBias @5000 (bias: Out<f32>, texture: Handle);
    1054 blocking cuTexRefGetMipmapLevelClamp @5000 (min: Out<f32>, max: Out<f32>, texture: Handle);
    1055 blocking cuTexRefGetMaxAnisotropy @5000 (max: Out<i32>, texture: Handle);
    1056 blocking cuTexRefGetBorderColor @8000 (color: Out<[f32; 4]>, texture: Handle);
    1057 blocking cuTexRefGetFlags @2000 (flags: Out<u32>, texture: Handle);
}
