//! A TCP accept loop that limits the number of unauthenticated connections.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Spawns `handshake` for each connection, with at most `max_pending` running at once. `handshake` must spawn another
/// task for a connection that it has authenticated.
///
/// At the limit, the oldest pending connection is closed. Refusing the newest instead would let a flood of idle
/// connections lock out legitimate clients, whose handshakes are short.
pub async fn accept_with_limit<F>(
    listener: TcpListener,
    max_pending: usize,
    handshake: impl Fn(TcpStream, SocketAddr) -> F,
) -> !
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut pending = VecDeque::<JoinHandle<()>>::new();
    loop {
        let (stream, mut address) = match listener.accept().await {
            Ok(connection) => connection,
            Err(error) => {
                crate::warn_rate_limited!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        pending.retain(|task| !task.is_finished());
        if pending.len() >= max_pending
            && let Some(oldest) = pending.pop_front()
        {
            oldest.abort();
            // The socket closes when the task ends. Without this wait, a burst could exhaust the file descriptors.
            let _ = oldest.await;
        }
        address.set_ip(address.ip().to_canonical());
        pending.push_back(tokio::spawn(handshake(stream, address)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::io::AsyncReadExt;
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn burst_evicts_oldest_connections() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut clients = Vec::new();
        for _ in 0..50 {
            clients.push(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        }
        let (counter, (count_sender, mut open_counts)) = (Arc::new(()), mpsc::unbounded_channel());
        tokio::spawn(accept_with_limit(listener, 4, move |stream, _| {
            let connection = (stream, counter.clone());
            count_sender.send(Arc::strong_count(&counter) - 1).unwrap();
            async move {
                let _connection = connection;
                std::future::pending().await
            }
        }));
        for accepted_count in 1..=50 {
            assert_eq!(open_counts.recv().await, Some(accepted_count.min(4)));
        }
        for client in &mut clients[..46] {
            assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        }
    }
}
