"""Everyday things by kind, and what is true of every thing of a kind."""

THINGS = {
    "bird": "sparrow eagle owl pigeon crow robin parrot swan hawk duck heron falcon",
    "fruit": "apple banana pear peach cherry mango plum lemon grape melon apricot fig",
    "tool": "hammer wrench screwdriver chisel drill shovel axe rake spade mallet trowel crowbar",
    "vehicle": "car bus truck bicycle tram van tractor train taxi scooter motorcycle ambulance",
    "fish": "salmon trout cod tuna herring shark carp sardine haddock eel mackerel catfish",
    "garment": "shirt coat jacket dress skirt sweater scarf sock glove blouse vest robe",
    "piece of furniture": "chair table sofa bed desk wardrobe stool bench cupboard bookcase armchair dresser",
    "musical instrument": "piano violin guitar flute trumpet drum cello harp clarinet banjo oboe tuba",
}
TRAITS = {
    "bird": ["has feathers", "has a beak", "has wings"],
    "fruit": ["can be eaten when ripe", "grows from a flower", "gives juice"],
    "tool": ["is used for work by hand", "is kept in a shed or workshop", "is sold in hardware shops"],
    "vehicle": ["has wheels", "carries people or goods", "needs brakes"],
    "fish": ["has gills", "has fins", "breathes under water"],
    "garment": ["is worn on the body", "is made of cloth", "comes in several sizes"],
    "piece of furniture": ["furnishes a room", "is sold in furniture shops", "stands on the floor"],
    "musical instrument": ["is played in concerts", "is used to make music", "is taught in music schools"],
}
MEMBERS = {kind: names.split() for kind, names in THINGS.items()}
KIND_OF = {name: kind for kind, names in MEMBERS.items() for name in names}


def a(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"
