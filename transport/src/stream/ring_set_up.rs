//! How a stream moves from its Unix socket to rings in shared memory.

use super::duplex::{Stream, take_connection};
use super::io::{Connection, ReadHalf, WriteHalf};
use super::receiver::Receiver;
use super::ring::halves;
use super::sender::Sender;
use crate::{Error, Transport};
use std::os::fd::AsFd;
use tensortier_common::wire::Request;
use tensortier_platform::ring::{self, Reader, Writer};

/// On the connecting side: moves a stream that is on a Unix socket to rings. It leaves any other as it is.
pub async fn request(stream: &mut Stream) -> Result<(), Error> {
    if stream.transport != Transport::Shm {
        return Ok(());
    }
    stream.sender.send(&Request::Rings).await?;
    let rings = ring::open(stream.receiver.receive_fd().await?.as_fd())?;
    install(&mut stream.sender, &mut stream.receiver, rings)
}

/// The accepting side of [`request`]. This side creates the memory, so that the peer cannot shrink it.
pub async fn grant(
    sender: &mut Sender,
    receiver: &mut Receiver,
    capacity: usize,
) -> Result<(), Error> {
    let (fd, writer, reader) = ring::create(capacity)?;
    install(sender, receiver, (writer, reader))?;
    sender.send_fd(fd.as_fd()).await
}

fn install(
    sender: &mut Sender,
    receiver: &mut Receiver,
    rings: (Writer, Reader),
) -> Result<(), Error> {
    let Connection::Plain(socket) = take_connection(sender, receiver)? else {
        return Err(Error::unexpected("a Unix socket"));
    };
    let (writer, reader) = halves(socket, rings);
    sender.half = WriteHalf::Ring(writer);
    receiver.half = ReadHalf::Ring(reader);
    Ok(())
}
