// Where each expert lies in the Atlas. Topics are spread over a sphere, and pull an expert by their affinity.

import { affinitiesOf, experts } from "./experts.js";

const PULL = 12; // the power of an affinity, so that the favourite topic mostly decides the direction

function onSphere(number, total) {
  const y = 1 - (2 * (number + 0.5)) / total;
  const [radius, turn] = [Math.sqrt(1 - y * y), number * Math.PI * (3 - Math.sqrt(5))];
  return [radius * Math.cos(turn), y, radius * Math.sin(turn)];
}

/** Only so that experts with the same figures don't hide each other. */
function scatter(expert, axis) {
  const noise = (salt) => Math.abs((Math.sin(expert * 12.9898 + axis * 78.233 + salt) * 43758.5453) % 1);
  return 0.085 * (noise(0) + noise(1) + noise(2) - 1.5);
}

/** The more an expert favours one topic, the farther out it lies. One that no topic called on is left out. */
export function layOut() {
  const { topics } = experts.atlas;
  const anchors = topics.map((_, number) => onSphere(number, topics.length));
  const stars = [];
  for (let expert = 0; expert < experts.places.length; expert++) {
    const shares = affinitiesOf(expert);
    const best = Math.max(...shares);
    if (!best) continue;
    const pulled = anchors[0].map((_, axis) => shares.reduce((sum, part, x) => sum + (part / best) ** PULL * anchors[x][axis], 0));
    const devotion = Math.max(0, best / 255 - 1 / topics.length) / (1 - 1 / topics.length);
    stars.push({ expert, topic: shares.indexOf(best), devotion, place: pulled, x: 0, y: 0, nearness: 1 });
  }
  // By rank, since most experts of most models are nearly even, and would all lie on one spot.
  for (const [rank, star] of stars.sort((a, b) => a.devotion - b.devotion).entries()) {
    const reach = (0.12 + 0.55 * (rank / stars.length) ** 0.8 + 0.4 * Math.sqrt(star.devotion)) / (Math.hypot(...star.place) || 1);
    star.place = star.place.map((value, axis) => value * reach + scatter(star.expert, axis));
  }
  // By topic, since a change of colour is what a canvas finds dear.
  return { anchors, stars: stars.sort((a, b) => a.topic - b.topic || b.devotion - a.devotion) };
}
