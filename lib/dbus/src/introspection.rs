//! Non-recursive introspection of objects that have children.
//!
//! zbus describes all descendants of an object in full. `busctl` mis-parses nested nodes: it applies the direction of a
//! method's last argument to the next signal, and prints an error for each. So these objects list their children by name
//! only, as other D-Bus libraries do.

use zbus::names::InterfaceName;
use zbus::object_server::Interface;
use zbus::{Connection, fdo, interface};

use crate::service::ROOT_PATH;

const INTROSPECTABLE: &str = "org.freedesktop.DBus.Introspectable";

struct ShallowIntrospection {
    /// The XML for the object's interfaces, other than this one.
    interfaces_xml: String,
    children: Vec<String>,
}

#[interface(name = "org.freedesktop.DBus.Introspectable", introspection_docs = false)]
impl ShallowIntrospection {
    fn introspect(&self) -> String {
        let children: String = self.children.iter().map(|child| format!("  <node name=\"{child}\"/>\n")).collect();
        format!("<node>\n{}{}{children}</node>\n", describe_interface(self), self.interfaces_xml)
    }
}

pub(crate) fn describe_interface(interface: &impl Interface) -> String {
    let mut xml = String::new();
    interface.introspect_to_writer(&mut xml, 2);
    xml
}

/// Replaces the introspection of the existing object at `path`. `children` are path segments.
pub(crate) async fn replace_introspection(
    connection: &Connection,
    path: &str,
    interfaces_xml: String,
    children: Vec<String>,
) -> zbus::Result<()> {
    let server = connection.object_server();
    let introspection =
        ShallowIntrospection { interfaces_xml: interfaces_xml + &describe_interface(&fdo::Properties), children };
    if let Ok(existing) = server.interface::<_, ShallowIntrospection>(path).await {
        *existing.get_mut().await = introspection;
        return Ok(());
    }
    server.remove_named(path, InterfaceName::from_static_str_unchecked(INTROSPECTABLE)).await?;
    server.at(path, introspection).await.map(drop)
}

/// Installs non-recursive introspection on [`ROOT_PATH`] and its ancestors. `object_paths` are all the children of
/// [`ROOT_PATH`] that `connection` serves.
pub async fn serve_parent_introspection(connection: &Connection, object_paths: &[&str]) -> zbus::Result<()> {
    let children = object_paths.iter().filter_map(|path| path.rsplit('/').next()).map(str::to_owned).collect();
    replace_introspection(connection, ROOT_PATH, describe_interface(&fdo::ObjectManager), children).await?;
    replace_introspection(connection, "/org", String::new(), vec!["outboard".to_owned()]).await?;
    replace_introspection(connection, "/", String::new(), vec!["org".to_owned()]).await
}
