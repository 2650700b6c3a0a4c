//! A get, in windows that keep the client within its allowance.

use super::allowance::Hold;
use super::conversation::Conversation;
use tensortier_common::Status;
use tensortier_common::wire::{Found, GetItem, Reply, Route};
use tensortier_storage::Value;
use tensortier_transport::Error;

impl<'a> Conversation<'a, '_> {
    pub async fn get(
        &mut self,
        route: Route,
        view: bool,
        mut items: &[GetItem<'_>],
    ) -> Result<(), Error> {
        while !items.is_empty() {
            let (values, _hold) = self.find_window(items).await?;
            items = &items[values.len()..];

            let (mut blocks, mut loans) = (Vec::with_capacity(values.len()), Vec::new());
            let mut describe = |Value { block, layout, checksum }| {
                let loan =
                    (view && route == Route::Mapped).then(|| self.session.lend(&block)).flatten();
                let found = Found { len: block.size(), layout, checksum, loan };
                loans.extend(loan);
                blocks.push(block);
                found
            };
            let reply =
                Reply::Values(values.into_iter().map(|value| value.map(&mut describe)).collect());
            if route == Route::Inline || blocks.is_empty() {
                self.answer(&reply, &blocks).await?;
            } else {
                self.expose(&reply, blocks, loans).await?;
            }
        }
        Ok(())
    }

    /// Looks up as many leading items as the client may hold, and at least one.
    async fn find_window(
        &mut self,
        items: &[GetItem<'_>],
    ) -> Result<(Vec<Result<Value, Status>>, Hold<'a>), Error> {
        let mut hold = self.session.transfers.hold();
        loop {
            let (mut values, mut wanted) = (Vec::with_capacity(items.len()), 0);
            let mut may_hold = |bytes| {
                wanted = bytes;
                hold.try_spend(bytes)
            };
            self.with_turn(|turn| {
                values.extend(items.iter().map_while(|item| turn.get(item, &mut may_hold)))
            })?;
            if !values.is_empty() {
                return Ok((values, hold));
            }
            drop(hold);
            hold = self.session.transfers.hold_for(wanted).await;
        }
    }
}
