//! User objects: reference-counted destructors that graphs can own.

use std::iter::repeat_n;
use std::sync::Arc;

use crate::abi::{Address, Handle, Out};
use crate::error::*;
use crate::state::*;

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`.
const NO_DESTRUCTOR_SYNC: u32 = 1;
/// `CU_GRAPH_USER_OBJECT_MOVE`.
const MOVE_REFERENCES: u32 = 1;

type References = Vec<Arc<UserObject>>;

/// Returns `count` new references to `object`, to which `owner` must have one.
fn clone_references(owner: &References, object: Handle, count: u32) -> Result<References> {
    let reference = owner.iter().find(|reference| reference.handle == object && count != 0).ok_or(INVALID_VALUE)?;
    Ok(repeat_n(reference.clone(), count as usize).collect())
}

/// Removes `count` references to `object` from `owner`.
fn take_references(owner: &mut References, object: Handle, count: u32) -> Result<References> {
    let owned_count = owner.iter().filter(|reference| reference.handle == object).count();
    require((1..=owned_count).contains(&(count as usize)), INVALID_VALUE)?;
    Ok(owner.extract_if(.., |reference| reference.handle == object).take(count as usize).collect())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuUserObjectCreate(
    object: Out<Handle>,
    data: Address,
    destroy: Option<extern "C" fn(Address)>,
    count: u32,
    flags: u32,
) -> Status {
    let mut driver = lock_driver()?;
    let destroy = destroy.filter(|_| count != 0 && flags == NO_DESTRUCTOR_SYNC).ok_or(INVALID_VALUE)?;
    let handle = driver.create_handle();
    object.set(handle)?;
    driver.user_objects.extend(repeat_n(Arc::new(UserObject { handle, destroy, data }), count as usize));
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuUserObjectRetain(object: Handle, count: u32) -> Status {
    let mut driver = lock_driver()?;
    let references = clone_references(&driver.user_objects, object, count)?;
    driver.user_objects.extend(references);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuUserObjectRelease(object: Handle, count: u32) -> Status {
    take_references(&mut lock_driver()?.user_objects, object, count).map(drop)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) -> Status {
    let mut driver = lock_driver()?;
    driver.get_graph(graph)?;
    let references = match flags {
        0 => clone_references(&driver.user_objects, object, count)?,
        MOVE_REFERENCES => take_references(&mut driver.user_objects, object, count)?,
        _ => return Err(INVALID_VALUE),
    };
    driver.get_graph(graph)?.user_objects.extend(references);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphReleaseUserObject(graph: Handle, object: Handle, count: u32) -> Status {
    take_references(&mut lock_driver()?.get_graph(graph)?.user_objects, object, count).map(drop)
}
