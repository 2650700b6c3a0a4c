//! Macros that turn one async function into a test for each transport.

/// Makes a test of each `async fn()` that needs the devices of `tools/rdma-vm`.
#[macro_export]
macro_rules! guest_tests {
    ($($name:ident),+ $(,)?) => {
        $(mod $name {
            $crate::guest_tests!(@ super::$name());
        })+
    };
    (@ $call:expr) => {
        #[tokio::test]
        #[ignore = "needs RDMA devices: `make test-rdma` runs it in a guest"]
        async fn in_guest() {
            $call.await
        }
    };
}

/// Makes a test of each `async fn(Transport)` for each transport. The prefix `network:` leaves only
/// those that a [`Relay`](crate::Relay) can carry, and `striped:` those that have stripes.
#[macro_export]
macro_rules! transport_tests {
    ($($name:ident),+ $(,)?) => {
        $($crate::transport_tests!($name: shm Shm, tcp Tcp, tls Tls, quic Quic; Rdma);)+
    };
    (network: $($name:ident),+ $(,)?) => {
        $($crate::transport_tests!($name: tcp Tcp, tls Tls, quic Quic);)+
    };
    (striped: $($name:ident),+ $(,)?) => {
        $($crate::transport_tests!($name: tcp Tcp, tls Tls);)+
    };
    ($name:ident: $($test:ident $transport:ident),+ $(; $guest:ident)?) => {
        mod $name {
            $(#[tokio::test]
            async fn $test() {
                super::$name(tensortier_client::Transport::$transport).await
            })+
            $($crate::guest_tests!(@ super::$name(tensortier_client::Transport::$guest));)?
        }
    };
}
