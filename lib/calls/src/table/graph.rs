//! Graphs.

use super::prelude::*;

crate::call::calls! { graph_calls:
    800 blocking cuGraphCreate @10000 (graph: Out<Handle>, flags: u32) [UNORDERED];
    801 blocking cuGraphDestroy @10000 (graph: Handle) [UNORDERED MODIFIES_GRAPH];
    802 blocking cuGraphClone @10000 (clone: Out<Handle>, graph: Handle) [UNORDERED];
    803 blocking cuGraphNodeFindInClone @10000 (found: Out<Handle>, node: Handle, clone: Handle) [UNORDERED];
    804 blocking cuGraphDestroyNode @10000 (node: Handle) [UNORDERED MODIFIES_GRAPH];
    805 blocking cuGraphNodeGetType @10000 (node: Handle, kind: Out<Enum>) [UNORDERED] => memcpy_node::get_node_type;
    806 blocking cuGraphGetNodes @10000 (graph: Handle, nodes: InOut<Handle> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    807 blocking cuGraphGetRootNodes @10000 (graph: Handle, nodes: InOut<Handle> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    808 blocking cuGraphGetEdges @10000 (graph: Handle, from: InOut<Handle> = count.read().unwrap_or(0), to: InOut<Handle> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    809 blocking cuGraphGetEdges_v2 @12030 (graph: Handle, from: InOut<Handle> = count.read().unwrap_or(0), to: InOut<Handle> = count.read().unwrap_or(0), edges: InOut<u64> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    810 blocking cuGraphNodeGetDependencies @10000 (node: Handle, nodes: InOut<Handle> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    811 blocking cuGraphNodeGetDependencies_v2 @12030 (node: Handle, nodes: InOut<Handle> = count.read().unwrap_or(0), edges: InOut<u64> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    812 blocking cuGraphNodeGetDependentNodes @10000 (node: Handle, nodes: InOut<Handle> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    813 blocking cuGraphNodeGetDependentNodes_v2 @12030 (node: Handle, nodes: InOut<Handle> = count.read().unwrap_or(0), edges: InOut<u64> = count.read().unwrap_or(0), count: InOut<usize>) [UNORDERED];
    814 blocking cuGraphAddDependencies @10000 (graph: Handle, from: In<Handle> = count, to: In<Handle> = count, count: usize) [UNORDERED MODIFIES_GRAPH];
    815 blocking cuGraphAddDependencies_v2 @12030 (graph: Handle, from: In<Handle> = count, to: In<Handle> = count, edges: In<u64> = count, count: usize) [UNORDERED MODIFIES_GRAPH];
    816 blocking cuGraphRemoveDependencies @10000 (graph: Handle, from: In<Handle> = count, to: In<Handle> = count, count: usize) [UNORDERED MODIFIES_GRAPH];
    817 blocking cuGraphRemoveDependencies_v2 @12030 (graph: Handle, from: In<Handle> = count, to: In<Handle> = count, edges: In<u64> = count, count: usize) [UNORDERED MODIFIES_GRAPH];

    818 blocking cuGraphDebugDotPrint @11030 (graph: Handle, path: CStrPtr, flags: u32) [UNORDERED] => logs::print_graph;

    820 blocking cuGraphAddNode @12020 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: Nested<Node>) [UNORDERED MODIFIES_GRAPH] => graph::add_node_v1;
    821 blocking cuGraphAddNode_v2 @12030 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, edges: In<u64> = count, count: usize, parameters: Nested<Node>) [UNORDERED MODIFIES_GRAPH] => graph::add_node;
    822 blocking cuGraphAddKernelNode @10000 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: Nested<KernelNodeV1>) [UNORDERED MODIFIES_GRAPH];
    823 blocking cuGraphAddKernelNode_v2 @12000 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: Nested<KernelNode>) [UNORDERED MODIFIES_GRAPH];
    824 blocking cuGraphAddMemcpyNode @10000 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: Nested<Copy3D>, context: Context) [UNORDERED MODIFIES_GRAPH] => memcpy_node::add;
    825 blocking cuGraphAddMemsetNode @10000 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: In<sys::CUDA_MEMSET_NODE_PARAMS>, context: Context) [UNORDERED MODIFIES_GRAPH];
    826 blocking cuGraphAddHostNode @10000 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: Nested<HostNode>) [UNORDERED MODIFIES_GRAPH];
    827 blocking cuGraphAddChildGraphNode @10000 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, child: Handle) [UNORDERED MODIFIES_GRAPH];
    828 blocking cuGraphAddEmptyNode @10000 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize) [UNORDERED MODIFIES_GRAPH];
    829 blocking cuGraphAddEventRecordNode @11010 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, event: Handle) [UNORDERED MODIFIES_GRAPH] => graph::add_event_dependency;
    830 blocking cuGraphAddEventWaitNode @11010 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, event: Handle) [UNORDERED MODIFIES_GRAPH] => graph::add_event_dependency;
    831 blocking cuGraphAddBatchMemOpNode @11070 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: Nested<MemOpNode>) [UNORDERED MODIFIES_GRAPH];
    832 blocking cuGraphAddMemAllocNode @11040 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, parameters: Nested<AllocNode>) [UNORDERED MODIFIES_GRAPH] => graph::add_alloc_node;
    833 blocking cuGraphAddMemFreeNode @11040 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, count: usize, address: Address) [UNORDERED MODIFIES_GRAPH];
    834 blocking cuGraphConditionalHandleCreate @12030 (handle: Out<u64>, graph: Handle, context: Context, value: u32, flags: u32) [UNORDERED MODIFIES_GRAPH];

    840 blocking cuGraphNodeSetParams @12020 (node: Handle, parameters: Nested<Node>) [UNORDERED MODIFIES_GRAPH] => memcpy_node::set_generic_params;
    841 blocking cuGraphKernelNodeSetParams @10000 (node: Handle, parameters: Nested<KernelNodeV1>) [UNORDERED MODIFIES_GRAPH];
    842 blocking cuGraphKernelNodeSetParams_v2 @12000 (node: Handle, parameters: Nested<KernelNode>) [UNORDERED MODIFIES_GRAPH];
    843 blocking cuGraphKernelNodeGetParams @10000 (node: Handle, parameters: Out<KernelNodeV1>) [UNORDERED] => node_params::get_kernel_params_v1;
    844 blocking cuGraphKernelNodeGetParams_v2 @12000 (node: Handle, parameters: Out<KernelNode>) [UNORDERED] => node_params::get_kernel_params;
    845 blocking cuGraphKernelNodeCopyAttributes @11000 (to: Handle, from: Handle) [UNORDERED MODIFIES_GRAPH];
    846 blocking cuGraphKernelNodeGetAttribute @11000 (node: Handle, attribute: Enum, value: InOut<sys::CUlaunchAttributeValue>) [UNORDERED];
    847 blocking cuGraphKernelNodeSetAttribute @11000 (node: Handle, attribute: Enum, value: InOut<sys::CUlaunchAttributeValue>) [UNORDERED MODIFIES_GRAPH];
    848 blocking cuGraphMemcpyNodeSetParams @10000 (node: Handle, parameters: Nested<Copy3D>) [UNORDERED MODIFIES_GRAPH] => memcpy_node::set_params;
    849 blocking cuGraphMemcpyNodeGetParams @10000 (node: Handle, parameters: Out<Copy3D>) [UNORDERED] => memcpy_node::get_params;
    850 blocking cuGraphMemsetNodeSetParams @10000 (node: Handle, parameters: In<sys::CUDA_MEMSET_NODE_PARAMS>) [UNORDERED MODIFIES_GRAPH];
    851 blocking cuGraphMemsetNodeGetParams @10000 (node: Handle, parameters: Out<sys::CUDA_MEMSET_NODE_PARAMS>) [UNORDERED];
    852 blocking cuGraphHostNodeSetParams @10000 (node: Handle, parameters: Nested<HostNode>) [UNORDERED MODIFIES_GRAPH];
    853 blocking cuGraphHostNodeGetParams @10000 (node: Handle, parameters: Out<HostNode>) [UNORDERED] => node_params::get_host_params;
    854 blocking cuGraphChildGraphNodeGetGraph @10000 (node: Handle, graph: Out<Handle>) [UNORDERED];
    855 blocking cuGraphEventRecordNodeSetEvent @11010 (node: Handle, event: Handle) [UNORDERED MODIFIES_GRAPH];
    856 blocking cuGraphEventRecordNodeGetEvent @11010 (node: Handle, event: Out<Handle>) [UNORDERED];
    857 blocking cuGraphEventWaitNodeSetEvent @11010 (node: Handle, event: Handle) [UNORDERED MODIFIES_GRAPH];
    858 blocking cuGraphEventWaitNodeGetEvent @11010 (node: Handle, event: Out<Handle>) [UNORDERED];
    859 blocking cuGraphBatchMemOpNodeSetParams @11070 (node: Handle, parameters: Nested<MemOpNode>) [UNORDERED MODIFIES_GRAPH];
    860 blocking cuGraphBatchMemOpNodeGetParams @11070 (node: Handle, parameters: Out<MemOpNode>) [UNORDERED] => node_params::get_mem_op_params;
    861 blocking cuGraphMemAllocNodeGetParams @11040 (node: Handle, parameters: Out<AllocNode>) [UNORDERED] => node_params::get_alloc_params;
    862 blocking cuGraphMemFreeNodeGetParams @11040 (node: Handle, address: Out<Address>) [UNORDERED];

    870 blocking cuGraphInstantiate_v2 @11000 | cuGraphInstantiate @10000 (exec: Out<Handle>, graph: Handle, failed: InOut<Handle>, log: InOut<c_char> = len, len: usize) [UNORDERED];
    871 blocking cuGraphInstantiateWithFlags @11040 (exec: Out<Handle>, graph: Handle, flags: u64) [UNORDERED];
    872 blocking cuGraphInstantiateWithParams @12000 | cuGraphInstantiateWithParams_ptsz @12000 (exec: Out<Handle>, graph: Handle, parameters: Nested<InstantiateParams>);
    873 blocking cuGraphExecDestroy @10000 (exec: Handle) => graph::destroy_exec;
    874 blocking cuGraphUpload @11010 | cuGraphUpload_ptsz @11010 (exec: Handle, stream: Stream);
    875 posted cuGraphLaunch @10000 | cuGraphLaunch_ptsz @10000 (exec: Handle, stream: Stream) => graph::launch;
    876 blocking cuGraphExecGetFlags @12000 (exec: Handle, flags: Out<u64>) [UNORDERED];
    877 blocking cuGraphExecUpdate @10020 (exec: Handle, graph: Handle, failed: InOut<Handle>, result: InOut<Enum>);
    878 blocking cuGraphExecUpdate_v2 @12000 (exec: Handle, graph: Handle, result: InOut<sys::CUgraphExecUpdateResultInfo>);
    879 blocking cuGraphExecNodeSetParams @12020 (exec: Handle, node: Handle, parameters: Nested<Node>) => memcpy_node::set_generic_exec_params;
    880 blocking cuGraphExecKernelNodeSetParams @10010 (exec: Handle, node: Handle, parameters: Nested<KernelNodeV1>);
    881 posted cuGraphExecKernelNodeSetParams_v2 @12000 (exec: Handle, node: Handle, parameters: Nested<KernelNode>) => graph::update_kernel_node;
    882 blocking cuGraphExecMemcpyNodeSetParams @10020 (exec: Handle, node: Handle, parameters: Nested<Copy3D>, context: Context) => memcpy_node::set_exec_params;
    883 blocking cuGraphExecMemsetNodeSetParams @10020 (exec: Handle, node: Handle, parameters: In<sys::CUDA_MEMSET_NODE_PARAMS>, context: Context);
    884 blocking cuGraphExecHostNodeSetParams @10020 (exec: Handle, node: Handle, parameters: Nested<HostNode>);
    885 posted cuGraphExecChildGraphNodeSetParams @11010 (exec: Handle, node: Handle, child: Handle) => graph::update_child_node;
    886 blocking cuGraphExecEventRecordNodeSetEvent @11010 (exec: Handle, node: Handle, event: Handle);
    887 blocking cuGraphExecEventWaitNodeSetEvent @11010 (exec: Handle, node: Handle, event: Handle);
    888 blocking cuGraphExecBatchMemOpNodeSetParams @11070 (exec: Handle, node: Handle, parameters: Nested<MemOpNode>);
    889 blocking cuGraphNodeSetEnabled @11060 (exec: Handle, node: Handle, enabled: u32);
    890 blocking cuGraphNodeGetEnabled @11060 (exec: Handle, node: Handle, enabled: Out<u32>);

    891 blocking cuDeviceGraphMemTrim @11040 (device: Device);
    892 blocking cuDeviceGetGraphMemAttribute @11040 (device: Device, attribute: Enum, value: Out<u64>);
    893 blocking cuDeviceSetGraphMemAttribute @11040 (device: Device, attribute: Enum, value: In<u64>);
    894 blocking cuUserObjectCreate @11030 (object: Out<Handle>, data: usize, destroy: HostFn, count: u32, flags: u32) [UNORDERED] => callback::create_user_object;
    895 blocking cuUserObjectRetain @11030 (object: Handle, count: u32) [UNORDERED];
    896 blocking cuUserObjectRelease @11030 (object: Handle, count: u32) [UNORDERED];
    897 blocking cuGraphRetainUserObject @11030 (graph: Handle, object: Handle, count: u32, flags: u32) [UNORDERED];
    898 blocking cuGraphReleaseUserObject @11030 (graph: Handle, object: Handle, count: u32) [UNORDERED];
    899 blocking cuGraphNodeGetContainingGraph @13010 (node: Handle, graph: Out<Handle>) [UNORDERED];
    900 blocking cuGraphNodeGetLocalId @13010 (node: Handle, id: Out<u32>) [UNORDERED];
    901 blocking cuGraphNodeGetToolsId @13010 (node: Handle, id: Out<u64>) [UNORDERED];
    902 blocking cuGraphGetId @13010 (graph: Handle, id: Out<u32>) [UNORDERED];
    903 blocking cuGraphExecGetId @13010 (exec: Handle, id: Out<u32>) [UNORDERED];
    904 blocking cuGraphNodeGetParams @13020 (node: Handle, parameters: Out<Node>) [UNORDERED] => node_params::get_generic_params;
    905 blocking cuGraphAddNode_v3 @13040 (node: Out<Handle>, graph: Handle, after: In<Handle> = count, edges: In<u64> = count, count: usize, parameters: Nested<Node>) [UNORDERED MODIFIES_GRAPH] => graph::add_node_v3;
    906 blocking cuGraphNodeSetParams_v2 @13040 (node: Handle, parameters: Nested<Node>) [UNORDERED MODIFIES_GRAPH] => memcpy_node::set_generic_params_v2;
}
