//! The lookup behind `cuGetProcAddress`.

use outboard_calls::{
    Symbol,
    sys::CUdriverProcAddressQueryResult::{self, *},
    table::{DRIVER, UNSUPPORTED},
};
use rustc_hash::FxHashMap;

/// Every version of each call with its address, by the name without suffixes.
pub struct SymbolTable(FxHashMap<&'static str, Vec<(Symbol, usize)>>);

impl SymbolTable {
    /// Lists the symbols of a driver for `driver_version`. `get_address` returns the address of an exported symbol.
    pub fn new(driver_version: i32, get_address: impl Fn(&str) -> usize) -> Self {
        let supported = DRIVER.iter().flat_map(|(_, calls)| *calls).flat_map(|info| info.symbols);
        let unsupported = UNSUPPORTED.iter().flat_map(|group| group.symbols);
        let mut versions = FxHashMap::<_, Vec<_>>::default();
        for symbol in supported.chain(unsupported).filter(|symbol| (1..=driver_version).contains(&symbol.since_version))
        {
            versions.entry(symbol.base_name()).or_default().push((*symbol, get_address(symbol.name)));
        }
        Self(versions)
    }

    /// Returns the address of the newest version of `base_name` that `cuda_version` has. `prefers_per_thread` selects the
    /// variant for the per-thread default stream, if the call has one.
    pub fn find_address(
        &self,
        base_name: &str,
        cuda_version: i32,
        prefers_per_thread: bool,
    ) -> Result<usize, CUdriverProcAddressQueryResult> {
        let versions = self.0.get(base_name).ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)?;
        let is_per_thread = prefers_per_thread && versions.iter().any(|(symbol, _)| Symbol::is_per_thread(symbol.name));
        versions
            .iter()
            .filter(|(symbol, _)| {
                symbol.since_version <= cuda_version && Symbol::is_per_thread(symbol.name) == is_per_thread
            })
            .max_by_key(|(symbol, _)| symbol.since_version)
            .map(|&(_, address)| address)
            .ok_or(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each symbol's address is the length of its name.
    fn create_table() -> SymbolTable {
        SymbolTable::new(13000, str::len)
    }

    #[test]
    fn version_selects_the_symbol() {
        let find_symbol = |cuda_version| create_table().find_address("cuGraphAddNode", cuda_version, false);
        assert_eq!(find_symbol(12010), Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT));
        assert_eq!(find_symbol(12020), Ok("cuGraphAddNode".len()));
        assert_eq!(find_symbol(13000), Ok("cuGraphAddNode_v2".len()));
    }

    #[test]
    fn call_that_the_driver_lacks_is_not_found() {
        let find_symbol =
            |driver_version| SymbolTable::new(driver_version, str::len).find_address("cuGraphGetId", 13000, false);
        assert_eq!(find_symbol(13000), Err(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
        assert_eq!(find_symbol(13010), Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT));
    }

    #[test]
    fn per_thread_variant_is_used_where_it_exists() {
        assert_eq!(create_table().find_address("cuLaunchKernel", 13000, true), Ok("cuLaunchKernel_ptsz".len()));
        assert_eq!(create_table().find_address("cuInit", 13000, true), Ok("cuInit".len()));
    }
}
