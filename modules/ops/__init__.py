"""Operations whose stock forms are slow on a CPU."""
