//! The model of one retained key: a register, whose reads return the latest write. The simulation
//! and the tests of real clusters both check the operations that they record against it.

use porcupine_rs::Model;

/// An operation on the key. `None` is an absent key: a read that missed, or a removal.
#[derive(Debug, Clone)]
pub enum Access {
    Read(Option<u32>),
    Write(Option<u32>),
}

#[derive(Debug, Clone)]
pub struct Register;

impl Model for Register {
    type State = Option<u32>;
    type Op = Access;
    type Metadata = ();

    fn init() -> Option<u32> {
        None
    }

    fn step(state: &Option<u32>, access: &Access) -> (bool, Option<u32>) {
        match *access {
            Access::Read(found) => (found == *state, *state),
            Access::Write(value) => (true, value),
        }
    }
}
