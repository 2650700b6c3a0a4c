//! A proxy in front of an S3 server, with which a test can refuse requests or delay them.

use crate::{eventually, free_address};
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// What the proxy does with a request.
#[derive(Debug, Clone, Copy)]
pub enum Treatment {
    Pass,
    /// The proxy answers with this status, and the server never sees the request.
    Answer(u16),
    /// The server gets it at [`S3Proxy::release`], even if its sender has gone by then.
    Hold,
}

type Rule = Box<dyn FnMut(&str) -> Treatment + Send>;

struct State {
    rule: Mutex<Rule>,
    releases: watch::Sender<()>,
    held: AtomicUsize,
}

pub struct S3Proxy {
    pub address: SocketAddr,
    state: Arc<State>,
    _task: JoinSet<()>,
}

impl S3Proxy {
    pub async fn to(server: SocketAddr) -> Self {
        let address = free_address();
        let listener = TcpListener::bind(address).await.unwrap();
        let state = Arc::new(State {
            rule: Mutex::new(Box::new(|_| Treatment::Pass)),
            releases: watch::Sender::new(()),
            held: AtomicUsize::new(0),
        });
        let shared = state.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut requests = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                requests.spawn(serve(client, server, shared.clone()));
            }
        });
        Self { address, state, _task: task }
    }

    /// Lets `rule` decide on each later request, given its request line and headers.
    pub fn treat(&self, rule: impl FnMut(&str) -> Treatment + Send + 'static) {
        *self.state.rule.lock().unwrap() = Box::new(rule);
    }

    /// How many requests are being held.
    pub fn held(&self) -> usize {
        self.state.held.load(Ordering::SeqCst)
    }

    pub async fn until_holding(&self, count: usize) {
        eventually("the requests are held", async || self.held() == count).await;
    }

    /// Returns once the server has answered all that was held.
    pub async fn release(&self) {
        self.state.releases.send_replace(());
        self.until_holding(0).await;
    }
}

/// Serves one request, and closes the connection.
async fn serve(client: TcpStream, server: SocketAddr, state: Arc<State>) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if client.read_line(&mut head).await? == 0 {
            return Ok(());
        }
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |digits| digits.parse().unwrap())];
    client.read_exact(&mut body).await?;
    let forward = async || {
        let mut server = TcpStream::connect(server).await?;
        let head = head.replace("\r\n\r\n", "\r\nconnection: close\r\n\r\n");
        server.write_all(head.as_bytes()).await?;
        // A server that refuses a write before it has read the body resets the connection.
        let _ = server.write_all(&body).await;
        let _ = server.peek(&mut [0]).await;
        io::Result::Ok(server)
    };
    let treatment = state.rule.lock().unwrap()(&head);
    let mut answering = match treatment {
        Treatment::Pass => forward().await?,
        Treatment::Answer(status) => {
            let headers = "etag: \"0\"\r\ncontent-length: 0\r\nconnection: close";
            let answer = format!("HTTP/1.1 {status} Test\r\n{headers}\r\n\r\n");
            return client.write_all(answer.as_bytes()).await;
        }
        Treatment::Hold => {
            let mut releases = state.releases.subscribe();
            state.held.fetch_add(1, Ordering::SeqCst);
            releases.changed().await.unwrap();
            let answering = forward().await.unwrap();
            state.held.fetch_sub(1, Ordering::SeqCst);
            answering
        }
    };
    // The answer is passed on as it comes, since SeaweedFS sometimes stays connected after it.
    tokio::io::copy(&mut answering, &mut client).await.map(drop)
}
