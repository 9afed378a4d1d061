//! D-Bus over TLS, and relaying messages between two connections.

use std::io;

use futures_util::TryStreamExt;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;
use zbus::conn::AuthMechanism;
use zbus::connection::Builder;
use zbus::message::{Message, Type};
use zbus::{Connection, MessageStream, fdo};

/// Returns a builder for a connection over `tls`, which has authenticated both ends already, and the task that copies
/// its bytes.
pub(crate) fn build_over_tls(
    mut tls: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<(Builder<'static>, JoinHandle<io::Result<()>>)> {
    let (inner, mut outer) = UnixStream::pair()?;
    let copy_task = tokio::spawn(async move { copy_bidirectional(&mut tls, &mut outer).await.map(drop) });
    Ok((Builder::unix_stream(inner.into_std()?).auth_mechanism(AuthMechanism::Anonymous), copy_task))
}

/// Relays messages in both directions until either end closes. A client message that `authorize` rejects is dropped,
/// and a method call gets the reason as an AccessDenied error.
pub(crate) async fn relay_messages(
    client: MessageStream,
    bus: MessageStream,
    authorize: impl Fn(&Message) -> Result<(), String>,
) -> zbus::Result<()> {
    let (to_client, to_bus) = (Connection::from(&client), Connection::from(&bus));
    let inbound = client.try_for_each(async |message| {
        let header = message.header();
        match authorize(&message) {
            Ok(()) => to_bus.send(&message).await,
            Err(reason) if header.message_type() == Type::MethodCall => {
                to_client.reply_dbus_error(&header, fdo::Error::AccessDenied(reason)).await
            }
            Err(_) => Ok(()),
        }
    });
    let outbound = bus.try_for_each(async |message| to_client.send(&message).await);
    tokio::select! {
        result = inbound => result,
        result = outbound => result,
    }
}
