//! What the service side of every interface shares.

use tokio::sync::{mpsc, oneshot};
use zbus::fdo;

/// The path of each daemon's ObjectManager, and the parent of its objects.
pub const ROOT_PATH: &str = "/org/outboard";

/// The channel on which a daemon returns the result of a method call.
pub type Reply<T> = oneshot::Sender<fdo::Result<T>>;

/// Sends a method call to the main loop of `daemon`, and waits for the result.
pub(crate) async fn send_request<R, T>(
    daemon: &str,
    requests: &mpsc::Sender<R>,
    create_request: impl FnOnce(Reply<T>) -> R,
) -> fdo::Result<T> {
    let (reply, result) = oneshot::channel();
    let stopping_error = || fdo::Error::Failed(format!("{daemon} is stopping"));
    requests.send(create_request(reply)).await.map_err(|_| stopping_error())?;
    result.await.map_err(|_| stopping_error())?
}
